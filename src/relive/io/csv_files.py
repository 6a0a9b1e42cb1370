"""CSV files, whose cells have no types. A look at the first lines tells pyarrow how to parse."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError, needs
from relive.io.tables import Table, numbers_in, of_arrow, of_rows

HEAD_BYTES = 1 << 16
SEPARATORS = ",;\t|"
_LIKE_A_VALUE = re.compile(r"\W*\d[\d\W_e]*|(array|tensor)\(.*|\[.*\]|true|false", re.I | re.S)
_WITH_COMMA = re.compile(r"[+-]?\d*,\d+(e[+-]?\d+)?", re.I)
_WITH_POINT = re.compile(r"[+-]?\d*\.\d+(e[+-]?\d+)?", re.I)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_LIKE_A_PAIR = re.compile(r"(0|-?[1-9]\d{0,2}),(0|[1-9]\d{0,2})")  # such as a square of a grid


class _Dialect(NamedTuple):
    separator: str
    lines_above: int  # the header
    decimal: str

    def way_in(self, options: str) -> str:
        """The end of a refusal, for a file that only its author can interpret."""
        return (
            f"pass the frame from pandas.read_csv(path, sep={self.separator!r}, "
            f"skiprows={self.lines_above}{options})"
        )


def read_csv(path: Path) -> Table:
    with needs("pyarrow", "tables"):
        import pyarrow
        import pyarrow.compute
        import pyarrow.csv
    with pyarrow.input_stream(path) as file:
        head = file.read(HEAD_BYTES).decode("utf-8-sig", "replace")
    not_utf8 = "it isn't UTF-8. Pass the frame from pandas.read_csv(path, encoding=...)"
    if "\0" in head:
        raise ValueError(f"it has zero bytes, so it is damaged or {not_utf8}")
    dialect = _dialect_of(head)
    try:
        table = pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=dialect.lines_above),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                invalid_row_handler=_skip_if_blank,
            ),
            pyarrow.csv.ConvertOptions(decimal_point=dialect.decimal),
        )
        names = table.column_names
    except UnicodeError:
        raise ValueError(not_utf8) from None
    except pyarrow.ArrowException as error:
        raise ValueError(
            f"line {dialect.lines_above + 1} looks like the header, so each line below it must be "
            f"a row with as many cells: {str(error)[:200]}"
        ) from None
    is_blank = np.ones(len(table), bool)  # a spreadsheet saves an empty row as its separators
    for column in table.columns:
        is_text = pyarrow.types.is_string(column.type)
        is_blank &= (pyarrow.compute.equal(column, "") if is_text else column.is_null()).to_numpy()
    table = table.filter(~is_blank)
    is_spaced = all(name.startswith(" ") for name in names[1:])  # as in `obs, action, reward`

    def convert(number: int) -> Array:
        name, column = names[number].strip(), table.column(number).combine_chunks()
        if pyarrow.types.is_string(column.type):
            column = pyarrow.compute.utf8_trim(column, " ") if is_spaced else column
            return _of_text(name, column.to_numpy(zero_copy_only=False), dialect)
        return of_arrow(name, column)

    return Table(names, convert)


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _dialect_of(head: str) -> _Dialect:
    """Takes the separator under which the header has the most names, unless `sep=` gives one."""
    stated = re.match(r'"?sep=([ -~\t])"?[,;\t]*[\r\n]', head, re.I)
    rows_by_separator = {sign: _rows(head, sign) for sign in (stated[1] if stated else SEPARATORS)}
    headers = {sign: _header_of(rows) for sign, rows in rows_by_separator.items()}
    separator = max(headers, key=lambda sign: headers[sign][0])
    line, rows = headers[separator][1], rows_by_separator[separator]
    cells = [cell for at in rows if at > line for cell in rows[at]]
    return _Dialect(separator, line, _decimal_sign(cells, separator))


def _rows(head: str, separator: str) -> dict[int, list[str]]:
    """The rows that aren't blank, by the number of lines above each."""
    reader, rows, line = csv.reader(io.StringIO(head, newline=""), delimiter=separator), {}, 0
    for cells in reader:
        if "".join(cells).strip():
            rows[line] = [cell.strip() for cell in cells]
        line = reader.line_num
    return rows


def _header_of(rows: dict[int, list[str]]) -> tuple[int, int]:
    """Finds the first row with the most names. Returns their count, and the lines above the row.

    A title fills fewer cells than the header does. A note with many commas overshoots the table.
    """
    widths = Counter(map(len, rows.values()))
    width = max(widths, key=lambda width: (width - 1) * widths[width], default=0)
    names = {
        line: sum(1 for cell in cells if cell and not _LIKE_A_VALUE.fullmatch(cell))
        for line, cells in rows.items()
        if not any(cells[width:])
    }
    line = max(names, key=names.__getitem__, default=0)
    return names.get(line, 0), line


def _decimal_sign(cells: list[str], separator: str) -> str:
    """A comma if some number can only be read so, and none has a decimal point."""
    clear = [cell for cell in cells if not _LIKE_THOUSANDS.fullmatch(cell)]
    if separator == ",":
        clear = [cell for cell in clear if not _LIKE_A_PAIR.fullmatch(cell)]
    has_commas, has_points = (any(map(one.fullmatch, clear)) for one in (_WITH_COMMA, _WITH_POINT))
    return "," if has_commas and not has_points else "."


def _of_text(name: str, cells: Array, dialect: _Dialect) -> Array:
    """Converts a column that pyarrow left as text to flags or numbers, unless it is all words."""
    words = [cell.strip().lower() for cell in cells]
    if {"true", "false"} & set(words) and set(words) <= {"true", "false", "1", "0"}:
        return np.isin(words, ["true", "1"])
    if not any(map(_LIKE_A_VALUE.fullmatch, words)):
        return cells
    return of_rows(name, [_parsed(name, row, cell, dialect) for row, cell in enumerate(cells)])


def _parsed(name: str, row: int, cell: str, dialect: _Dialect) -> Array:
    text = cell.strip()
    if not text:
        raise SchemaError(f"{name}: row {row} is empty")
    is_vector = text[0] in "[("  # pandas writes these with points, whatever its `decimal`
    if dialect.decimal == "," and not is_vector:
        text = text.translate(str.maketrans(",.", ".,"))
    if (numbers := numbers_in(text)) is not None:
        return numbers
    if re.fullmatch(r"[+-]?[\d.,]*,[\d.,]*(e[+-]?\d+)?", text, re.I):
        raise SchemaError(
            f"{name}: row {row} is {cell[:60]!r}, in which a comma or a point may be the decimal "
            "sign, or group thousands. If the whole file has decimal commas, "
            + dialect.way_in(", decimal=',', thousands='.'")
            + ". If it has decimal points, swap those two. If it has both, mend the cells"
        )
    raise SchemaError(
        f"{name}: row {row} isn't a number or a vector: {cell[:60]!r}. Mend the cell or, if the "
        f"whole column is text, {dialect.way_in(f', decimal={dialect.decimal!r}')}"
    )
