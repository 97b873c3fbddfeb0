"""What the readers refuse at once. All of it lies far above real use."""

MAX_BYTES = 200_000_000
MAX_ROWS = 1_000_000
MAX_COLUMNS = 1_000
MAX_CHARACTERS = 100_000  # of one question, answer, statement or primer
MAX_TITLE_ROWS = 50  # above the header


def check(name: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"{name} has more {unit} than the limit of {limit:,}; keep only what is needed.")
