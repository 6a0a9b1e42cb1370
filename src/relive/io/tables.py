"""Parquet files and data frames as columns, and the cells of any table as arrays."""

import io
import json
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
    return Table(names, lambda at: _of_series(str(names[at]), frame[names[at]]))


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
        return cells
    rows = [_numbers(name, first_row + row, cell) for row, cell in enumerate(cells)]
    return of_rows(name, rows, first_row)


def of_rows(name: str, rows: list[Array], first_row: int = 0) -> Array:
    if len({row.shape for row in rows}) == 1:
        return of_cells(name, np.stack(rows), first_row)
    return np.fromiter(rows, object, len(rows))


def numbers_in(text: str) -> Array | None:
    """Parses a number, or a vector as pandas writes it, such as `[0.1 0.2]`."""
    if text.startswith("[["):
        return _nested_numbers(text)
    brackets = text[:1] + text[-1:]  # in a spreadsheet, (5) is a negative number
    is_vector = brackets == "[]" or (brackets == "()" and ", " in text)
    separator = r"\s*,\s+|\s+" if " " in text else ","
    numbers = re.split(separator, text[1:-1].strip()) if is_vector else text
    for dtype in (np.int64, np.float64):
        try:
            return np.array(numbers).astype(dtype)
        except (ValueError, OverflowError):
            continue
    return None


def _nested_numbers(text: str) -> Array | None:
    """Parses nested lists, or an array of several axes as NumPy prints it, with no commas."""
    cell = r"[^\s,\[\]]+"
    zeros = re.sub(r"(?<=[0\]])\s+(?=[0\[])", ",", re.sub(cell, "0", text))
    try:
        shape = np.shape(json.loads(zeros))
    except ValueError:  # the brackets don't match, or the lists differ in length
        return None
    flat = numbers_in(f"[{' '.join(re.findall(cell, text))}]")
    return flat.reshape(shape) if flat is not None and all(shape) else None


def _of_series(name: str, series: Any) -> Array:
    """Text stays text, unless every cell is a vector, as in a frame that went through a CSV."""
    cells = of_cells(name, np.asarray(series))
    if cells.ndim > 1 or not isinstance(cells[0], str):
        return cells
    vectors = []
    for cell in cells:
        if (vector := numbers_in(cell.strip())) is None or not vector.ndim:
            return cells
        vectors.append(vector)
    return of_rows(name, vectors)


def _numbers(name: str, row: int, cell: Any) -> Array:
    if isinstance(cell, bytes):
        raise SchemaError(f"{name}: row {row} isn't text in UTF-8")
    if isinstance(cell, str):
        raise SchemaError(
            f"{name}: row {row} is the text {cell[:60]!r}, while other rows are empty or numbers. "
            "Give the whole column one type"
        )
    array = np.asarray(cell.tolist() if getattr(cell, "dtype", None) == object else cell)  # noqa: E721
    if array.dtype.kind not in "biuf":
        raise SchemaError(f"{name}: row {row} is empty, or isn't numbers: {repr(cell)[:60]}")
    return array


def _pictures(encoded: Any) -> Array:
    with needs("pillow", "tables"):
        from PIL import Image
    return np.stack([np.asarray(Image.open(io.BytesIO(one.as_py()))) for one in encoded])
