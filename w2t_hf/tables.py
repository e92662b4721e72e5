"""The one reader and writer of CSV, TSV and xlsx tables. Every cell is text, so ids keep their leading zeros."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from w2t_hf.files import atomic_file

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")
_DELIMITERS = "\t,;|"
_SAMPLE_ROWS = 60
_LONGEST_EXCEL_CELL = 32_767
# A spreadsheet would run these as formulas. A leading apostrophe disarms them, and reading takes it off again.
_FORMULA = re.compile(r"(?![+-]?[\d.]+(e[+-]?\d+)?$)'*[=+\-@]")

Row = tuple[int, list[str]]


def column_key(name: str) -> str:
    """'Patient ID ', 'patient-id' and 'PATIENT_ID' are all 'patient_id'."""
    return re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """The first of `names` that is among the normalised `columns`. 'PatientID' counts as 'patient_id'."""
    present = {column.replace("_", ""): column for column in columns}
    keys = (column_key(name).replace("_", "") for name in names)
    return next((present[key] for key in keys if key in present), None)


def clean_text(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.replace("\u200b", "").replace("\ufeff", "").replace("\xa0", " "))
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel, 'CSV UTF-8' or .xlsx).") from None


def read_table(path: str | Path, *, required: Sequence[str] = ()) -> pd.DataFrame:
    """Read stripped strings, with columns named by `column_key` and indexed by line number.

    Titles, comments and blank rows are skipped. A repeated column becomes `name_2`, an unnamed one `column_3`.
    """
    path = Path(path)
    wanted = [column_key(name) for name in required]
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is in a format that w2t does not read. Save it as .xlsx or CSV.")
    is_workbook = path.suffix.lower() in (".xlsx", ".xlsm")
    rows = _workbook_rows(path) if is_workbook else _text_rows(path)
    if not rows:
        raise ValueError(f"{path} is empty. It needs a row of column names, then the data.")
    start = _find_header(rows[:_SAMPLE_ROWS], wanted)
    header = rows[start][1]
    body = [(line, cells) for line, cells in rows[start + 1 :] if cells != header]
    for line, cells in () if is_workbook else body:
        if _extent(cells) > len(header):
            raise ValueError(
                f"{path}, line {line}: {_extent(cells)} cells under the {len(header)} column names of line "
                f"{rows[start][0]}. Name every column, and put quotes around cells that hold the separator."
            )
    width = max(_extent(cells) for _, cells in rows[start:])
    header = _pad(header, width)
    table = pd.DataFrame(
        [_pad(cells, width) for _, cells in body], [line for line, _ in body], _unique_names(header), dtype=object
    )
    table = table[[name for name, given in zip(table, header, strict=True) if given or table[name].any()]]
    if missing := [name for name in wanted if name not in table]:
        raise ValueError(f"{path} has no column {', '.join(missing)}. Its columns are: {', '.join(table)}.")
    return table


def _extent(cells: list[str]) -> int:
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1]), 0)


def _pad(cells: list[str], width: int) -> list[str]:
    return (cells + [""] * width)[:width]


def _unique_names(header: list[str]) -> list[str]:
    given = [column_key(cell) or f"column_{number}" for number, cell in enumerate(header, 1)]
    names: list[str] = []
    for key in given:
        name, copy = key, 1
        while name in names or (copy > 1 and name in given):
            copy += 1
            name = f"{key}_{copy}"
        names.append(name)
    return names


def _is_description(rows: list[Row]) -> bool:
    return all(cells[0].startswith("#") for _, cells in rows)


def _find_header(rows: list[Row], wanted: Sequence[str] = ()) -> int:
    """The first row that reaches as far right as the data does, and is neither a title nor a comment."""
    extents = [_extent(cells) for _, cells in rows]
    width = sorted(extents)[len(extents) * 3 // 4]
    for index, (_, cells) in enumerate(rows):
        named = wanted and set(wanted) <= set(map(column_key, cells))
        if named and extents[index] >= min(2, width) and not _is_description(rows[index : index + 2]):
            return index
    filled = [sum(map(bool, cells)) for _, cells in rows]
    wide = [index for index in range(len(rows)) if extents[index] >= width and filled[index] > max(filled) / 2]
    # A header stops short of the data when its last column has no name.
    nearly = [index for index in range(len(rows)) if filled[index] > max(2, max(filled) * 0.7)]
    candidates = sorted({*wide, *nearly}) or [0]
    plain = next((index for index in candidates if not rows[index][1][0].startswith("#")), len(rows))
    marked = [index for index in candidates if index < plain and not rows[index][1][0].startswith("# ")]
    # One '#id' row is a header. Several are cBioPortal's description of the header below them.
    return marked[0] if len(marked) == 1 else plain % len(rows)


def _split(text: str, delimiter: str, *, strict: bool) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for raw in reader:
            cells = [clean_text(cell) for cell in raw]
            if any(cells):
                yield line, [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in cells]
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(f'line {line}: a quote is not closed. Inside a quoted cell, write " as "".') from None


def _text_rows(path: Path) -> list[Row]:
    text = re.sub(r'\A"?sep=."?.*', "", read_text(path))
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def fit(delimiter: str) -> tuple[float, int]:
        """The right delimiter cuts the header, and the rows below it, into the same number of cells."""
        rows = list(islice(_split(text, delimiter, strict=False), _SAMPLE_ROWS))
        widths = [len(cells) for _, cells in rows[_find_header(rows) :]] if rows else [0]
        if widths[0] < 2:
            return 0, 0
        return sum(1 if width == widths[0] else 0.5 * (1 < width < widths[0]) for width in widths), widths[0]

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=fits.__getitem__)
    # With none that fits most rows, the table has one column.
    lines = len(list(islice(_split(text, best, strict=False), _SAMPLE_ROWS)))
    first_line = text.lstrip().partition("\n")[0]
    if best not in first_line and fits[best][0] < min(2, lines):
        best = "\t"
    try:
        return list(_split(text, best, strict=True))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from None


def _workbook_rows(path: Path) -> list[Row]:
    """The rows of the first visible sheet that holds a table. One with a single column may be a cover page."""
    import openpyxl

    sheets = []
    with path.open("rb") as file:
        try:
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
                cells = ([_cell_text(cell) for cell in row] for row in sheet.iter_rows())
                rows = [(line, row) for line, row in enumerate(cells, 1) if any(row)]
                if rows and sheet.sheet_state == "visible":
                    if any(sum(map(bool, row)) > 1 for _, row in rows):
                        return rows
                    sheets.append(rows)
        except (zipfile.BadZipFile, KeyError, SyntaxError):
            raise ValueError(f"{path} is not a readable workbook. Save it again as .xlsx, with no password.") from None
    return sheets[0] if sheets else []


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.12g}%"
        zeros = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(zeros) if value == int(value) else f"{value:.15g}"
    return "" if value is None else clean_text(str(value))


def write_table(path: str | Path, rows: Iterable[Mapping[str, Any]], *, columns: Sequence[str] = ()) -> None:
    """Write xlsx, TSV or CSV, by suffix. `columns` come first, and give an empty table its header."""
    path, rows = Path(path), list(rows)
    names = list(dict.fromkeys([*columns, *(name for row in rows for name in row)]))
    cells: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    with atomic_file(path) as partial:
        if path.suffix.lower() == ".xlsx":
            _write_workbook(partial, cells)
            return
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
        for row in cells:
            texts = ("" if value is None else clean_text(str(value)) for value in row)
            writer.writerow(f"'{text}" if _FORMULA.match(text) else text for text in texts)
        # Without a byte-order mark, Excel misreads anything beyond ASCII.
        text = buffer.getvalue()
        partial.write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig", newline="")


def _write_workbook(path: Path, rows: list[list[Any]]) -> None:
    import openpyxl
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = openpyxl.Workbook()
    sheet = book.active
    sheet.freeze_panes = "A2"
    for line, row in enumerate(rows, 1):
        for column, value in enumerate(row, 1):
            cell = sheet.cell(line, column)
            if isinstance(value, int | float):
                cell.value = value
                continue
            text = "" if value is None else clean_text(ILLEGAL_CHARACTERS_RE.sub(" ", str(value)))
            if len(text) > _LONGEST_EXCEL_CELL:
                raise ValueError(f"Row {line} has a cell longer than Excel allows. Write a .csv file instead.")
            cell.value, cell.data_type, cell.number_format = text, "s", "@"
    book.save(path)
