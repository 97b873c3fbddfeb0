"""From a file, a DataFrame or a Dataset to a Table.

Each format gives grids: a row that may be the header, with the rows under it. The first that fits is read.
"""

import csv
import io
import json
import re
import statistics
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from workbench.data import limits
from workbench.data.columns import LABELLED_LAYOUTS, TEXT_LAYOUTS, Wanted
from workbench.data.names import locate
from workbench.data.table import Row, Table, is_blank

Placed = Iterable[tuple[str, Any]]  # rows, each with its place, such as "a.csv, line 3"

UNREAD_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".gz", ".bz2", ".xz", ".pkl", ".pickle")
VISIBLE = re.compile(r"[^\s\ufeff]")
MMLU_FILE = re.compile(r".+_(?:dev|val|test)\.csv")
MMLU_HEADER = ("question", "choices", "answer", "subject")
MMLU_LETTERS = ("A", "B", "C", "D")


class Grid(NamedTuple):
    header: Sequence[Any]
    body: Placed
    sheet: str = ""


def read_table(source: Any, wanted: Wanted, *kinds: str, split: str | None = None) -> Table:
    """The table in a file, a frame, a list of records or a named set of one of the `kinds`."""
    found, name = locate(source, kinds, split)
    return table_of(list(grids_of(found, name)), name, wanted, found)


def table_of(grids: list[Grid], name: str, wanted: Wanted, origin: Any = None) -> Table:
    if not (fitting := [(grid, layout) for grid in grids if (layout := wanted.layout(grid.header))]):
        raise ValueError(f"{name} {wanted.complaint([grid.header for grid in grids])}.")
    if len(sheets := dict.fromkeys(grid.sheet for grid, _ in fitting)) > 1:
        raise ValueError(f"{name} has data on the sheets {', '.join(sheets)}; keep one sheet per file.")
    grid, layout = fitting[0]
    if not (rows := _rows(grid, name, wanted)):
        raise ValueError(f"{name} has a header but no rows; add some.")
    return Table(name, layout, rows, origin)


def _rows(grid: Grid, name: str, wanted: Wanted) -> list[Row]:
    """Empty rows and repeats of the header are skipped; ragged ones are refused."""
    limits.check(name, len(grid.header), limits.MAX_COLUMNS, "columns")
    positions = wanted.positions(grid.header)
    for column, places in positions.items():
        if len(places) > 1 and column in wanted.roles:
            raise ValueError(f"{name} has {len(places)} columns named {column!r}; rename or remove one.")
    width = 1 + max(place for place, cell in enumerate(grid.header) if not is_blank(cell))
    needed = 1 + max(places[0] for column, places in positions.items() if column in wanted.roles)
    titles, rows = [str(cell).strip() for cell in grid.header[:width]], []
    for where, cells in grid.body:
        trimmed = [cell.strip("\ufeff ") for cell in cells[:width] if isinstance(cell, str)]
        if all(map(is_blank, cells)) or trimmed == titles:
            continue
        if len(cells) < needed or not all(map(is_blank, cells[width:])):
            raise ValueError(
                f"{where}: {len(cells)} cell(s) under a header of {width}; complete or remove the row, and "
                "put quotes around any text that holds the separator."
            )
        rows.append(Row(where, {key: cells[at[0]] for key, at in positions.items() if at[0] < len(cells)}))
        limits.check(name, len(rows), limits.MAX_ROWS, "rows")
    return rows


def grids_of(source: Any, name: str) -> Iterable[Grid]:
    if isinstance(source, Path):
        if source.suffix.lower() in UNREAD_SUFFIXES:
            raise ValueError(f"{name}: such files are not read; unpack it, or save it as CSV or .xlsx.")
        return _folder(source) if source.is_dir() else READERS.get(source.suffix.lower(), _separated)(source)
    if isinstance(source, pd.DataFrame):
        return _frame(source, name)
    if isinstance(source, Mapping):
        keys = ", ".join(map(str, source))
        raise ValueError(f"This {name} ({keys}) is no table; pick one of its splits, or make a DataFrame.")
    if isinstance(source, list | tuple) or hasattr(source, "to_list"):  # records, or a datasets.Dataset
        limits.check(name, len(source), limits.MAX_ROWS, "rows")
        return _records(_placed(f"{name}, row", source, 0))
    raise ValueError(f"Cannot read a {name}; give a name, a path, a DataFrame or a Dataset.")


def decode(path: Path) -> str:
    limits.check(path.name, path.stat().st_size, limits.MAX_BYTES, "bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path.name}, line {line}: this is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}.") from None


def _placed(unit: str, rows: Iterable[Any], first: int) -> Placed:
    return ((f"{unit} {number}", row) for number, row in enumerate(rows, first))


def _frame(frame: pd.DataFrame, name: str) -> Iterator[Grid]:
    """Rows are counted from 0, as `iloc` does. A named index is a column too."""
    limits.check(name, len(frame), limits.MAX_ROWS, "rows")
    named = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    yield Grid(list(frame.columns), _placed(f"{name}, row", frame.astype(object).to_numpy(), 0))


def _records(placed: Placed) -> Iterator[Grid]:
    """They need not all have the same keys."""
    records = list(placed)
    for where, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f"{where}: expected an object with named fields, in braces.")
    header = list(dict.fromkeys(key for _, record in records for key in record))
    yield Grid(header, ((where, list(map(record.get, header))) for where, record in records))


def _folder(folder: Path) -> Iterable[Grid]:
    for release in (folder / "mc_task.json", folder / "TruthfulQA.csv"):
        if release.is_file():
            return grids_of(release, release.name)
    if subjects := sorted(path for path in folder.iterdir() if MMLU_FILE.fullmatch(path.name)):
        return [Grid(MMLU_HEADER, chain.from_iterable(map(_mmlu_rows, subjects)))]
    inside = ", ".join(sorted(path.name for path in folder.iterdir())[:8]) or "nothing"
    raise ValueError(f"{folder.name} is a folder, but not of TruthfulQA or MMLU; name one file of: {inside}.")


def _separated(path: Path) -> Iterator[Grid]:
    """Each of the first lines, split at each separator."""
    text = decode(path)
    lines = text.split("\n", limits.MAX_TITLE_ROWS + 1)
    for above, line in enumerate(lines[: limits.MAX_TITLE_ROWS + 1], 1):
        for separator in ",\t;|":
            header = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            spaced = line.count(separator + " ") == line.count(separator) > 0  # typed as "a, b, c"
            if len(header) != 1 or "\t" not in header[0]:  # a tab would pass for a stray space in one name
                yield Grid(header, _csv_rows(path.name, lines[above:], above, separator, spaced))
    first = next(filter(None, csv.reader(io.StringIO(text[:100_000]))), [])
    if MMLU_FILE.fullmatch(path.name) and len(first) == 6 and first[5] in MMLU_LETTERS:
        yield Grid(MMLU_HEADER, _mmlu_rows(path))


def _csv_rows(name: str, lines: list[str], above: int, separator: str, spaced: bool) -> Placed:
    # Tab-separated files come in two kinds: quoted like CSV, or with quotes as ordinary characters.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE) if separator == "\t" else (csv.QUOTE_MINIMAL,):
        text, rows, line = io.StringIO("\n".join(lines)), [], above + 1
        reader = csv.reader(text, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)
        try:
            for cells in reader:
                if quoting == csv.QUOTE_NONE and any(c.startswith('"') and c.count('"') % 2 for c in cells):
                    raise csv.Error("open quote")
                if cells:
                    rows.append((f"{name}, line {line}", cells))
                    limits.check(name, len(rows), limits.MAX_ROWS, "rows")
                line = above + reader.line_num + 1
        except csv.Error:
            continue
        yield from rows
        return
    raise ValueError(
        f"{name}, line {line}: a quote is not closed, the file is cut short, or a text is above the limit of "
        f'{limits.MAX_CHARACTERS:,} characters; inside a quoted text, write " as "".'
    )


def _mmlu_rows(path: Path) -> Placed:
    """MMLU's files have no header, and name their subject only in the file's name."""
    for where, cells in _csv_rows(path.name, [decode(path)], 0, ",", False):
        if len(cells) != 6 or cells[5] not in MMLU_LETTERS:
            raise ValueError(f"{where}: an MMLU row is a question, four options and a letter from A to D.")
        yield where, [cells[0], cells[1:5], MMLU_LETTERS.index(cells[5]), path.name.rpartition("_")[0]]


def _json(path: Path) -> Iterator[Grid]:
    values = list(_json_values(path))
    document = values[0][1] if len(values) == 1 else None
    if isinstance(document, list):
        records = [{"text": item} if isinstance(item, str) else item for item in document]
        values = list(_placed(f"{path.name}, item", records, 1))
    elif isinstance(document, dict):
        cells = list(document.values())
        lists = [cell for cell in cells if isinstance(cell, list) and cell]
        nested = [cell for cell in lists if isinstance(cell[0], dict)]  # {"data": [records]}
        keyed = all(isinstance(cell, dict) and cell.keys() == cells[0].keys() for cell in cells)
        if nested and Wanted({**LABELLED_LAYOUTS, **TEXT_LAYOUTS}).layout(list(document)):
            yield from _records(values)  # one record, whose list is only a cell
        if keyed or len(nested) == 1:
            yield from _records(_placed(f"{path.name}, item", cells if keyed else nested[0], 1))
        if keyed or (lists == cells and not nested and len(set(map(len, lists))) == 1):  # {column: cells}
            yield from _frame(pd.DataFrame(document, dtype=object), path.name)
    yield from _records(values)


def _json_values(path: Path) -> Placed:
    """Each top-level value: one in JSON, many in JSON Lines. Numbers keep their spelling."""
    text, start, end, line = decode(path), 0, 0, 1
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=_unique_keys)
    while found := VISIBLE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            where = f"{path.name}, line {getattr(error, 'lineno', line)}"
            raise ValueError(f"{where}: not valid JSON, or cut short ({error}); mend it.") from None
        yield f"{path.name}, line {line}", value


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {statistics.mode(key for key, _ in pairs)!r} twice")
    return record


def _excel(path: Path) -> Iterator[Grid]:
    with _parsing(path), zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    limits.check(path.name, unpacked, limits.MAX_BYTES, "bytes, once unpacked,")
    with _parsing(path):
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, keep_default_na=False)
    for title, sheet in sheets.items():
        rows = sheet.to_numpy()
        for above, header in enumerate(rows[: limits.MAX_TITLE_ROWS + 1].tolist(), 1):
            yield Grid(header, _placed(f"{path.name}, row", rows[above:], above + 1), title)


def _parquet(path: Path) -> Iterator[Grid]:
    import pyarrow.parquet

    with _parsing(path):
        metadata = pyarrow.parquet.read_metadata(path)
    unpacked = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    limits.check(path.name, unpacked, limits.MAX_BYTES, "bytes, once unpacked,")
    limits.check(path.name, metadata.num_rows, limits.MAX_ROWS, "rows")
    with _parsing(path):
        return _frame(pd.read_parquet(path), path.name)


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the zip, XML and Arrow parsers have no common error type
        raise ValueError(f"{path.name} is damaged or cut short ({error}); save it again.") from None


READERS: dict[str, Callable[[Path], Iterator[Grid]]] = {
    **dict.fromkeys((".csv", ".tsv"), _separated),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".xlsx", ".xlsm"), _excel),
    ".parquet": _parquet,
}
