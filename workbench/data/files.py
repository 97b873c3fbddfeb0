"""From a file, a DataFrame or a Dataset to a Table."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.data import limits
from workbench.data.columns import Wanted
from workbench.data.table import Row, Table, from_frame, from_grid, from_records

SEPARATORS = ",\t;|"
UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".pkl", ".pickle")
MMLU_FILE = re.compile(r"(.+)_(?:dev|val|test)\.csv")
MMLU_LETTERS = ("A", "B", "C", "D")


def read_table(source: Any, name: str, wanted: Wanted) -> Table:
    if isinstance(source, Path):
        return _read_folder(source, name, wanted) if source.is_dir() else _read_file(source, wanted)
    if isinstance(source, pd.DataFrame):
        return from_frame(name, source, wanted)
    if isinstance(source, Mapping):
        raise ValueError(
            f"Expected one table, not a {type(source).__name__} of {', '.join(map(str, source))}; "
            "pick one of its splits, or make a DataFrame of it."
        )
    if isinstance(source, list | tuple) or hasattr(source, "to_list"):  # records, or a datasets.Dataset
        limits.check(name, len(source), limits.MAX_ROWS, "rows")
        return from_records(name, enumerate(source), wanted, "row")
    raise ValueError(f"Cannot read a {type(source).__name__}; give a name, a path, a DataFrame or a Dataset.")


def decode(path: Path) -> str:
    limits.check(path.name, path.stat().st_size, limits.MAX_BYTES, "bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f'{path.name}, line {line}: this is not UTF-8 text; save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from None
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}.") from None


def _read_file(path: Path, wanted: Wanted) -> Table:
    limits.check(path.name, path.stat().st_size, limits.MAX_BYTES, "bytes")
    suffix = path.suffix.lower()
    if suffix in UNREAD_SUFFIXES:
        raise ValueError(f"{path.name}: {suffix} files are not read; unpack it, or save it as CSV or .xlsx.")
    return READERS.get(suffix, _read_separated)(path, wanted)


def _read_folder(folder: Path, name: str, wanted: Wanted) -> Table:
    for release in (folder / "mc_task.json", folder / "TruthfulQA.csv"):
        if release.is_file():
            return _read_file(release, wanted)
    subjects = sorted(path for path in folder.iterdir() if MMLU_FILE.fullmatch(path.name))
    tables = [_read_file(path, wanted) for path in subjects]
    if tables and all(table.layout == "MMLU" for table in tables):
        return Table(name, "MMLU", [row for table in tables for row in table.rows])
    inside = ", ".join(sorted(path.name for path in folder.iterdir())[:8]) or "nothing"
    raise ValueError(
        f"{name} is a folder, but not a TruthfulQA release or an MMLU split; name what to read in it "
        f"(it holds {inside})."
    )


def _read_separated(path: Path, wanted: Wanted) -> Table:
    """The separator is the one with which one of the first lines parses as a header."""
    text = decode(path)
    lines = [line + "\n" for line in text.split("\n", limits.MAX_TITLE_ROWS + 1)]
    candidates = []
    for start, line in enumerate(lines[: limits.MAX_TITLE_ROWS + 1]):
        for separator in SEPARATORS:
            header = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            if len(header) == 1 and "\t" in header[0]:  # a name's stray spaces would hide the real separator
                continue
            candidates.append(header)
            if wanted.layout(header):
                spaced = line.count(separator + " ") == line.count(separator) > 0  # typed as "a, b, c"
                rows = _parse(path.name, "".join(lines[start + 1 :]), start + 1, separator, spaced)
                return from_grid(path.name, header, rows, wanted, "line")
    subject = MMLU_FILE.fullmatch(path.name)
    if subject and "MMLU" in wanted.layouts and not wanted.columns:
        rows = [row for row in _parse(path.name, text, 0, ",", False) if row[1]]
        if rows and len(rows[0][1]) == 6 and rows[0][1][5] in MMLU_LETTERS:
            return Table(path.name, "MMLU", [_mmlu_row(path.name, subject[1], *row) for row in rows])
    raise wanted.not_found(path.name, candidates)


def _parse(name: str, text: str, above: int, separator: str, spaced: bool) -> list[tuple[int, list[str]]]:
    """Rows, with the line on which each starts."""
    # Tab-separated files come in two kinds: quoted like CSV, or with quotes as ordinary characters.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        reader = csv.reader(
            io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
        )
        rows, line = [], above + 1
        try:
            for cells in reader:
                if quoting == csv.QUOTE_NONE and any(c.startswith('"') and c.count('"') % 2 for c in cells):
                    raise csv.Error("open quote")
                if cells:
                    rows.append((line, cells))
                    limits.check(name, len(rows), limits.MAX_ROWS, "rows")
                line = above + reader.line_num + 1
            return rows
        except csv.Error as error:
            cause = (
                f"a text is above the limit of {limits.MAX_CHARACTERS:,} characters, or a quote is not closed"
                if "field limit" in str(error)
                else 'a quote is not closed, or the file is cut short; inside a quoted text, write " as ""'
            )
    raise ValueError(f"{name}, line {line}: {cause}.")


def _mmlu_row(name: str, subject: str, line: int, cells: list[str]) -> Row:
    """MMLU's files have no header, and name their subject only in the file's name."""
    where = f"{name}, line {line}"
    if len(cells) != 6 or cells[5] not in MMLU_LETTERS:
        raise ValueError(f"{where}: an MMLU row is a question, four options and a letter from A to D.")
    answer = MMLU_LETTERS.index(cells[5])
    return Row(where, {"question": cells[0], "choices": cells[1:5], "answer": answer, "subject": subject})


def _read_json(path: Path, wanted: Wanted) -> Table:
    values = list(islice(_json_values(path), limits.MAX_ROWS + 1))
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, dict):
        cells, is_header = list(document.values()), wanted.layout(list(document))
        lists = [cell for cell in cells if isinstance(cell, list) and cell]
        nested = [cell for cell in lists if isinstance(cell[0], dict)]
        keyed = all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells)
        if is_header and (keyed or (lists == cells and not nested and len(set(map(len, lists))) == 1)):
            return from_frame(path.name, pd.DataFrame(document, dtype=object), wanted)  # {column: cells}
        if keyed:  # {key: record}
            document = cells
        elif len(nested) == 1 and not is_header:  # {"data": [records]}
            document = nested[0]
    if isinstance(document, list):
        records = [{"text": item} if isinstance(item, str) else item for item in document]
        return from_records(path.name, enumerate(records, 1), wanted, "item")
    return from_records(path.name, values, wanted, "line")


def _json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its line: one in JSON, many in JSON Lines. Numbers keep their spelling."""
    text, end, line = decode(path), 0, 1
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_unique_keys)
    visible, counted = re.compile(r"[^\s\ufeff]"), 0
    while found := visible.search(text, end):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path.name}, line {error.lineno}: not valid JSON ({error.msg}); mend the line, or get the "
                "whole file if it was cut short."
            ) from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path.name}, from line {line}: {error}.") from None
        yield line, value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has the key {key!r} twice; remove one")
    return record


def _read_excel(path: Path, wanted: Wanted) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        sheets = {}
        if unpacked <= limits.MAX_BYTES:
            sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    except Exception as error:  # the zip and XML parsers have no common error type
        raise ValueError(f"{path.name} is damaged or no Excel workbook ({error}); save it again.") from None
    limits.check(path.name, unpacked, limits.MAX_BYTES, "bytes, once unpacked,")
    tables, candidates = {}, []
    for title, sheet in sheets.items():
        grid = sheet.to_numpy().tolist()
        for start, header in enumerate(grid[: limits.MAX_TITLE_ROWS + 1], 1):
            candidates.append(header)
            if wanted.layout(header):
                rows = enumerate(grid[start:], start + 1)
                tables[title] = from_grid(path.name, header, rows, wanted, "row")
                break
    if len(tables) > 1:
        raise ValueError(f"{path.name} has data on the sheets {', '.join(tables)}; keep one sheet per file.")
    if not tables:
        raise wanted.not_found(path.name, candidates)
    return next(iter(tables.values()))


def _read_parquet(path: Path, wanted: Wanted) -> Table:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        limits.check(path.name, metadata.num_rows, limits.MAX_ROWS, "rows")
        unpacked = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
        limits.check(path.name, unpacked, limits.MAX_BYTES, "bytes, once unpacked,")
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, OSError):
        raise ValueError(f"{path.name} is cut short or is not a Parquet file; save it again.") from None
    return from_frame(path.name, frame, wanted)


READERS = {
    **dict.fromkeys((".csv", ".tsv"), _read_separated),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _read_json),
    **dict.fromkeys((".xlsx", ".xlsm"), _read_excel),
    ".parquet": _read_parquet,
}
