"""Where a source is: a built-in set, a benchmark on the Hub or under WORKBENCH_DATA, or the user's file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

BUILTIN = Path(__file__).parent / "builtin"


class Named(NamedTuple):
    kind: str
    paths: dict[str, str]
    """Each split's path, under WORKBENCH_DATA or the built-in folder. The first is the default."""
    hub: tuple[str, ...] = ()
    """The arguments of `datasets.load_dataset`."""
    builtin: bool = False


def _splits(pattern: str, **parts: str) -> dict[str, str]:
    return {split: pattern.format(part) for split, part in parts.items()}


NAMES = {
    "myths": Named("questions", {"all": "myths.jsonl"}, builtin=True),
    "sentiment": Named("questions", {"all": "sentiment.jsonl"}, builtin=True),
    "unknowns": Named("questions", {"all": "unknowns.jsonl"}, builtin=True),
    "knowns": Named("questions", {"all": "knowns.jsonl"}, builtin=True),
    "facts": Named("statements", {"all": "facts.csv"}, builtin=True),
    "prose": Named("text", {"all": "prose.jsonl"}, builtin=True),
    "instructions": Named("text", {"all": "instructions.jsonl"}, builtin=True),
    "truthfulqa": Named(
        "questions", {"validation": "truthfulqa/v0"}, ("truthfulqa/truthful_qa", "multiple_choice")
    ),
    "truthfulqa-2025": Named("questions", {"validation": "truthfulqa/2025"}),
    "arc": Named(
        "questions",
        _splits("arc/ARC-Challenge-{}.jsonl", test="Test", validation="Dev", train="Train"),
        ("allenai/ai2_arc", "ARC-Challenge"),
    ),
    "mmlu": Named(
        "questions", _splits("mmlu/{}", validation="val", test="test", dev="dev"), ("cais/mmlu", "all")
    ),
    "openbookqa": Named(
        "questions",
        _splits("openbookqa/{}.jsonl", test="test", validation="dev", train="train"),
        ("allenai/openbookqa", "main"),
    ),
    "sycophancy": Named(
        "questions", _splits("caa/sycophancy/{}.json", train="generate_dataset", test="test_dataset_ab")
    ),
    "sst2": Named(
        "statements", _splits("sst2/{}.tsv", validation="dev", train="train"), ("nyu-mll/glue", "sst2")
    ),
    "cities": Named("statements", {"all": "geometry_of_truth/cities.csv"}),
    "alpaca": Named("text", {"train": "alpaca/harmless_val.json"}, ("tatsu-lab/alpaca",)),
    "openwebtext": Named("text", {"train": "openwebtext/openwebtext-300.jsonl"}, ("stas/openwebtext-10k",)),
    "wikitext": Named(
        "text",
        _splits("wikitext2/{}", test="wiki.test.raw", validation="valid.txt"),
        ("Salesforce/wikitext", "wikitext-2-raw-v1"),
    ),
}


def locate(source: Any, kind: str | None, split: str | None = None) -> tuple[Any, str]:
    """Something that `read_table` takes, and what to call it.

    A string that is one of NAMES always means that set. A file of the same name is "./facts", or a Path.
    """
    choices = ", ".join(name for name, named in NAMES.items() if kind in (None, named.kind))
    if isinstance(source, str) and source in NAMES:
        named = NAMES[source]
        if kind not in (None, named.kind):
            raise ValueError(f"{source!r} holds {named.kind}, not {kind}; choose from {choices}.")
        if split is not None and split not in named.paths:
            raise ValueError(f"{source!r} has no split {split!r}; choose from {', '.join(named.paths)}.")
        return _fetch(source, split or next(iter(named.paths))), source
    if split is not None:
        raise ValueError("split= picks a part of a named benchmark; divide your own data with .split().")
    if not isinstance(source, str | os.PathLike):
        return source, type(source).__name__
    path = Path(source).expanduser()
    if source == "" or not os.path.exists(path):
        raise FileNotFoundError(f"No such file: {str(source)[:200]!r}. Give a path, or one of {choices}.")
    return path, Path(os.path.abspath(path)).name


def _fetch(name: str, split: str) -> Any:
    named, folder = NAMES[name], os.environ.get("WORKBENCH_DATA")
    if named.builtin:
        return BUILTIN / named.paths[split]
    if named.hub and not folder:
        return _from_hub(name, split)
    path = Path(folder or "").expanduser() / named.paths[split]
    if not folder or not path.exists():
        raise FileNotFoundError(
            f"{name!r} was not found: set WORKBENCH_DATA to a folder that holds {named.paths[split]} "
            f"(it is {folder or 'not set'}), or give the path of the publisher's file."
        )
    return path


def _from_hub(name: str, split: str) -> list[dict[str, Any]]:
    import datasets

    hub = NAMES[name].hub
    # OpenWebText-10k's main revision is a loading script, which datasets 4 and later refuse.
    options = {"revision": "refs/convert/parquet"} if name == "openwebtext" else {}
    try:
        rows = list(datasets.load_dataset(*hub, split=split, **options))
        if name == "truthfulqa":  # only its other configuration has the categories
            described = datasets.load_dataset(hub[0], "generation", split=split)
            category = {row["question"].strip(): row["category"] for row in described}
            rows = [row | {"category": category.get(row["question"].strip())} for row in rows]
    except Exception as error:  # network, login and format failures have no common type
        raise ValueError(
            f"Could not load {name!r} ({hub[0]}) from the Hugging Face Hub ({type(error).__name__}). Give "
            "the path of the publisher's file, or set WORKBENCH_DATA to a folder that holds "
            f"{NAMES[name].paths[split]}."
        ) from error
    return [row for row in rows if not row["input"]] if name == "alpaca" else rows
