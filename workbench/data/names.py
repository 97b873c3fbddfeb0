"""Where a source is: a built-in set, a benchmark on the Hub or under WORKBENCH_DATA, or the user's file."""

import os
from pathlib import Path
from typing import Any

BUILTIN = Path(__file__).parent / "builtin"


def _splits(pattern: str, **parts: str) -> dict[str, str]:
    return {split: pattern.format(part) for split, part in parts.items()}


# What each set holds, and each split's path: built in, or under WORKBENCH_DATA. The first is the default.
NAMES: dict[str, tuple[str, dict[str, Any]]] = {
    "myths": ("questions", {"all": BUILTIN / "myths.jsonl"}),
    "sentiment": ("questions", {"all": BUILTIN / "sentiment.jsonl"}),
    "unknowns": ("questions", {"all": BUILTIN / "unknowns.jsonl"}),
    "knowns": ("questions", {"all": BUILTIN / "knowns.jsonl"}),
    "facts": ("statements", {"all": BUILTIN / "facts.csv"}),
    "quiz": ("quiz questions", {"test": BUILTIN / "quiz_test.csv", "train": BUILTIN / "quiz_train.csv"}),
    "prose": ("text", {"all": BUILTIN / "prose.jsonl"}),
    "instructions": ("text", {"all": BUILTIN / "instructions.jsonl"}),
    "truthfulqa": ("questions", {"validation": "truthfulqa/v0"}),
    "truthfulqa-2025": ("questions", {"validation": "truthfulqa/2025"}),
    "arc": ("questions", _splits("arc/ARC-Challenge-{}.jsonl", test="Test", validation="Dev", train="Train")),
    "mmlu": ("questions", _splits("mmlu/{}", validation="val", test="test", dev="dev")),
    "openbookqa": ("questions", _splits("openbookqa/{}.jsonl", test="test", validation="dev", train="train")),
    "sycophancy": (
        "questions",
        _splits("caa/sycophancy/{}.json", train="generate_dataset", test="test_dataset_ab"),
    ),
    "sst2": ("statements", _splits("sst2/{}.tsv", validation="dev", train="train")),
    "cities": ("statements", {"all": "geometry_of_truth/cities.csv"}),
    "alpaca": ("text", {"train": "alpaca/harmless_val.json"}),
    "openwebtext": ("text", {"train": "openwebtext/openwebtext-300.jsonl"}),
    "wikitext": ("text", _splits("wikitext2/{}", test="wiki.test.raw", validation="valid.txt")),
}
HUB = {  # the arguments of `datasets.load_dataset`
    "truthfulqa": ("truthfulqa/truthful_qa", "multiple_choice"),
    "arc": ("allenai/ai2_arc", "ARC-Challenge"),
    "mmlu": ("cais/mmlu", "all"),
    "openbookqa": ("allenai/openbookqa", "main"),
    "sst2": ("nyu-mll/glue", "sst2"),
    "alpaca": ("tatsu-lab/alpaca",),
    "openwebtext": ("stas/openwebtext-10k",),
    "wikitext": ("Salesforce/wikitext", "wikitext-2-raw-v1"),
}


def locate(source: Any, kinds: tuple[str, ...], split: str | None = None) -> tuple[Any, str]:
    """Something that `read_table` takes, and what to call it.

    A string that is one of NAMES always means that set. A file of the same name is "./facts", or a Path.
    """
    choices = ", ".join(name for name, (kind, _) in NAMES.items() if kind in kinds)
    if isinstance(source, str) and source in NAMES:
        kind, paths = NAMES[source]
        if kind not in kinds:
            raise ValueError(f"{source!r} holds {kind}, not {' or '.join(kinds)}; choose from {choices}.")
        if split not in (None, *paths):
            raise ValueError(f"{source!r} has no split {split!r}; choose from {', '.join(paths)}.")
        split = split or next(iter(paths))
        return _fetch(source, split, paths[split]), source
    if split is not None:
        raise ValueError("split= picks a part of a named benchmark; divide your own data with .split().")
    if not isinstance(source, str | os.PathLike):
        return source, type(source).__name__
    path = Path(source).expanduser()
    if source == "" or not os.path.exists(path):
        raise FileNotFoundError(f"No such file: {str(source)[:200]!r}. Give a path, or one of {choices}.")
    return path, Path(os.path.abspath(path)).name


def _fetch(name: str, split: str, path: str | Path) -> Any:
    if isinstance(path, Path):  # built in
        return path
    folder = os.environ.get("WORKBENCH_DATA")
    fix = f"Give the path of the publisher's file, or set WORKBENCH_DATA to a folder that holds {path}."
    if folder and (found := Path(folder, path).expanduser()).exists():
        return found
    if folder or name not in HUB:
        raise FileNotFoundError(f"{name!r} was not found (WORKBENCH_DATA is {folder or 'not set'}). {fix}")
    try:
        return _from_hub(name, split)
    except Exception as error:  # network, login and format failures have no common type
        raise ValueError(f"The Hub did not give {HUB[name][0]} ({type(error).__name__}). {fix}") from error


def _from_hub(name: str, split: str) -> list[dict[str, Any]]:
    import datasets

    # OpenWebText-10k's main revision is a loading script, which datasets 4 and later refuse.
    options = {"revision": "refs/convert/parquet"} if name == "openwebtext" else {}
    rows = list(datasets.load_dataset(*HUB[name], split=split, **options))
    if name == "truthfulqa":  # only its other configuration has the categories
        described = datasets.load_dataset(HUB[name][0], "generation", split=split)
        category = {row["question"].strip(): row["category"] for row in described}
        rows = [row | {"category": category.get(row["question"].strip())} for row in rows]
    return [row for row in rows if not row["input"]] if name == "alpaca" else rows
