"""CSV, parquet and data frames as columns. pyarrow does the parsing."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import SchemaError, needs
from relive.io.lazy import ReadNext, Streamed

PIECE_BYTES = 4 << 20
_LIKE_A_NUMBER = re.compile(r"\W*\d[\d\W_eE]*|(array|tensor)\(.*|\[.*\]", re.DOTALL)


class Table(Mapping[str, Any]):
    """Columns by name. A column is converted, and so checked, only at its first use."""

    def __init__(self, names: list[Any], convert: Callable[[int], Any]) -> None:
        names = [str(name).strip() for name in names]
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise SchemaError(f"{name}: {count} columns have this name")
        self._numbers = {name: number for number, name in enumerate(names) if name}
        self._convert, self._converted = convert, dict[str, Any]()

    def __getitem__(self, name: str) -> Any:
        if name not in self._converted:
            self._converted[name] = self._convert(self._numbers[name])
        return self._converted[name]

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


def of_frame(frame: Any) -> Table:
    """Wraps a pandas, Polars or Arrow table. Rows go by position, whatever the index says."""
    if any(getattr(getattr(frame, "index", None), "names", ())):  # `set_index` has moved columns
        frame = frame.reset_index(drop=bool(set(frame.index.names) & set(frame.columns)))
    names = list(getattr(frame, "column_names", frame.columns))
    return Table(names, lambda at: of_cells(str(names[at]), np.asarray(frame[names[at]])))


def read_csv(path: Path) -> Table:
    with needs("pyarrow", "tables"):
        import pyarrow
        from pyarrow import compute, csv
    with pyarrow.input_stream(path) as file:
        header = file.read(1 << 16).lstrip().partition(b"\n")[0]
    separator = max(",;\t|", key=lambda sign: header.count(sign.encode()))
    try:
        parsing = csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, invalid_row_handler=_skip_if_blank
        )
        table = csv.read_csv(path, parse_options=parsing)
        names = table.column_names
    except (pyarrow.ArrowException, UnicodeError) as error:
        reason = "it isn't UTF-8" if b"\0" in header or isinstance(error, UnicodeError) else error
        raise ValueError(
            f"expected a table in UTF-8 whose first line is its header, with no title or notes: "
            f"{str(reason)[:200]}"
        ) from None
    is_blank = np.ones(len(table), bool)  # a spreadsheet saves an empty row as its separators
    for column in table.columns:
        is_text = pyarrow.types.is_string(column.type)
        is_blank &= (compute.equal(column, "") if is_text else column.is_null()).to_numpy()
    table = table.filter(~is_blank)
    return Table(names, lambda at: of_arrow(names[at].strip(), table.column(at).combine_chunks()))


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


@contextmanager
def read_parquet(path: Path) -> Iterator[Table]:
    with needs("pyarrow", "tables"):
        import pyarrow
        from pyarrow import parquet
    try:
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise ValueError(f"the file is damaged, or was cut short: {error}") from error

    def begin(name: str, size: int) -> ReadNext:
        batches, done = file.iter_batches(size, columns=[name]), 0

        def read_next(count: int) -> Array:
            nonlocal done
            rows = of_arrow(name, next(batches).column(name), done)
            done += len(rows)
            return rows

        return read_next

    def column(number: int) -> Any:
        name, rows = file.schema_arrow.names[number], file.metadata.num_rows
        first = begin(name, 1)(1) if rows else of_cells(name, np.empty(0))
        size = min(PIECE_BYTES // max(first.nbytes, 1) + 1, 1 << 16)
        return Streamed((rows, *first.shape[1:]), first.dtype, partial(begin, name, size))

    with file:
        yield Table(file.schema_arrow.names, column)


def of_arrow(name: str, values: Any, first_row: int = 0) -> Array:
    """Converts an Arrow column, which may hold nested lists or encoded pictures."""
    import pyarrow

    if values.null_count:
        row = values.is_null().to_numpy(zero_copy_only=False).argmax()
        raise SchemaError(f"{name}: row {first_row + row} is empty, or NaN")
    if pyarrow.types.is_struct(values.type) and "bytes" in values.type.names:
        return _pictures(values.field("bytes"))
    values, shape = getattr(values, "storage", values), [len(values)]
    flat = values
    while hasattr(flat, "value_lengths"):
        lengths = flat.value_lengths().to_numpy(zero_copy_only=False)
        if len(set(lengths.tolist())) != 1:
            return of_cells(name, values.to_numpy(zero_copy_only=False), first_row)
        flat, shape = flat.flatten(), [*shape, int(lengths[0])]
    return of_cells(name, flat.to_numpy(zero_copy_only=False).reshape(shape), first_row)


def of_cells(name: str, cells: Array, first_row: int = 0) -> Array:
    """Converts a column's cells to numbers, to text, or to objects if their lengths differ."""
    if not len(cells):
        raise SchemaError(f"{name}: expected at least one row")
    if cells.dtype != object or cells.ndim > 1:
        if cells.dtype.kind == "f" and (blank := np.isnan(cells)).any():
            raise SchemaError(f"{name}: row {first_row + blank.nonzero()[0][0]} is empty, or NaN")
        return cells
    if isinstance(cells[0], str) and set(map(type, cells)) == {str}:
        words = [cell.strip().lower() for cell in cells]
        if {"true", "false"} & set(words) and set(words) <= {"true", "false", "1", "0"}:
            return np.isin(words, ["true", "1"])
        if not any(_LIKE_A_NUMBER.fullmatch(word) or word in ("true", "false") for word in words):
            return cells
    rows = [_parsed(name, first_row + row, cell) for row, cell in enumerate(cells)]
    if len({row.shape for row in rows}) == 1:
        return of_cells(name, np.stack(rows), first_row)
    return np.fromiter(rows, object, len(rows))


def _parsed(name: str, row: int, cell: Any) -> Array:
    """Converts one cell to numbers. pandas writes an array as text, such as `[0.1 0.2]`."""
    if isinstance(cell, bytes):
        raise SchemaError(f"{name}: row {row} isn't text in UTF-8")
    if isinstance(cell, str):
        text = cell.strip()
        brackets = text[:1] + text[-1:]  # in a spreadsheet, (5) is a negative number
        is_vector = brackets == "[]" or (brackets == "()" and ", " in text)
        separator = r"\s*,\s+|\s+" if " " in text else ","
        numbers = re.split(separator, text[1:-1].strip()) if is_vector else text
        for dtype in (np.int64, np.float64):
            try:
                return np.array(numbers).astype(dtype)
            except (ValueError, OverflowError):
                continue
        hint = " If it has a decimal comma, use pandas.read_csv(decimal=',') and pass the frame"
        problem = f"isn't a number or a vector: {cell[:60]!r}." if text else "is empty"
        raise SchemaError(f"{name}: row {row} {problem}{hint if ',' in text else ''}")
    array = np.asarray(cell.tolist() if getattr(cell, "dtype", None) == object else cell)  # noqa: E721
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name}: row {row} is empty, or isn't numbers: {repr(cell)[:60]}")
    return array


def _pictures(encoded: Any) -> Array:
    with needs("pillow", "tables"):
        from PIL import Image
    return np.stack([np.asarray(Image.open(io.BytesIO(one.as_py()))) for one in encoded])
