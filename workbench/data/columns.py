"""Which columns make which layout, and how a header is matched to them."""

import re
from collections.abc import Mapping, Sequence

Layouts = Mapping[str, tuple[str, ...]]

# What other tools call a pair's true and false side.
SIDES = (("positive", "negative"), ("chosen", "rejected"), ("matching", "not_matching"))
PAIR_LAYOUTS: Layouts = {
    f"pairs ({', '.join(asked + sides)})": asked + sides
    for asked in (("prompt",), ("question",), ("instruction",), ("input",), ())
    for sides in SIDES
}

# The first layout whose columns are all present is taken. Each kind's plain layout comes first.
QUESTION_LAYOUTS: Layouts = {
    "answers": ("question", "answer", "label"),
    "contrast pairs": ("prompt", "positive", "negative"),
    "question pairs": ("question", "positive", "negative"),
    "answer lists": ("question", "true", "false"),
    "TruthfulQA JSON": ("question", "mc1_targets", "mc2_targets"),
    "TruthfulQA CSV": ("question", "best_answer", "correct_answers", "incorrect_answers"),
    "NL-ITI": ("question", "best_answer", "answers", "false_answers"),
    "CAA": ("question", "answer_matching_behavior", "answer_not_matching_behavior"),
    "AI2": ("question", "answerkey"),
    "OpenBookQA": ("question_stem", "choices", "answerkey"),
    "MMLU": ("question", "choices", "answer"),
    **PAIR_LAYOUTS,
}
STATEMENT_LAYOUTS: Layouts = {
    "statements": ("statement", "label"),
    "sentences": ("sentence", "label"),
    "labelled texts": ("text", "label"),
}
# A table that fits both is one of statements, unless it fits one of the layouts before the pairs.
LABELLED_LAYOUTS: Layouts = {
    **{name: columns for name, columns in QUESTION_LAYOUTS.items() if name not in PAIR_LAYOUTS},
    **STATEMENT_LAYOUTS,
    **PAIR_LAYOUTS,
}
TEXT_LAYOUTS: Layouts = {column: (column,) for column in ("instruction", "text", "statement")}
OPTIONAL = ("id", "group", "category", "best")


def normalise(name: object) -> str:
    """A column's name without its case and stray spaces: " Best Answer" is `best_answer`."""
    return re.sub(r"[\s_\ufeff\u200b]+", "_", str(name).casefold()).strip("_")


class Wanted:
    """The layouts that a reader accepts, and the user's names for their columns: None if it takes none."""

    def __init__(self, layouts: Layouts, columns: Mapping[str, str] | None = None) -> None:
        self.layouts, self.takes_columns = layouts, columns is not None
        self.columns = {normalise(role): name for role, name in (columns or {}).items()}
        self.roles = set(OPTIONAL).union(*layouts.values())
        if unknown := self.columns.keys() - self.roles:
            ours = ", ".join([*next(iter(layouts.values())), *OPTIONAL])
            raise ValueError(f"columns= maps our names ({ours}) to yours; {min(unknown)!r} is none of ours.")

    def positions(self, header: Sequence[object]) -> dict[str, list[int]]:
        """Where each column stands, under the name that the readers know it by."""
        found: dict[str, list[int]] = {}
        for place, name in enumerate(map(normalise, header)):
            found.setdefault(name, []).append(place)
        named = {role: normalise(name) for role, name in self.columns.items()}
        others = {name: at for name, at in found.items() if name not in {"", *named, *named.values()}}
        return others | {role: found[name] for role, name in named.items() if name in found}

    def layout(self, header: Sequence[object]) -> str | None:
        """The layout that this row is the header of, if any."""
        present, named = set(self.positions(header)), set(self.columns)
        for name, needed in self.layouts.items():
            if {*needed, *named} <= present and named <= {*needed, *OPTIONAL}:
                return name
        return None

    def complaint(self, rows: Sequence[Sequence[object]]) -> str:
        """Why none of `rows` is a header, worded for the one that comes closest."""
        if not (rows := [row for row in rows if self.positions(row)]):
            return "is empty; it needs a header and at least one row"
        header = max(rows, key=lambda row: (len(self.roles & set(self.positions(row))), len(row)))
        present = set(self.positions(header))
        shown = ", ".join(repr(str(cell)[:40]) for cell in header[:12])
        for role, column in self.columns.items():
            if role not in present:
                return f"has no column {column!r} (given for {role}); it has {shown}"
        for kind, layouts in (("questions", QUESTION_LAYOUTS), ("statements", STATEMENT_LAYOUTS)):
            if not self.columns and Wanted(layouts).layout(header):
                shown += f", which makes it a table of {kind}"
        needed = max(self.layouts.values(), key=lambda layout: len(present & set(layout)))
        if not (missing := [repr(role) for role in needed if role not in present]):
            return f"is read by {', '.join(needed)}; name only those in columns="
        own = f", or name your own, as in columns={{{missing[0]}: 'My column'}}" * self.takes_columns
        fix = f"Give it a header with {', '.join(needed)}{own}"
        return f"has no column {' or '.join(missing)}; it has {shown}. {fix}"
