"""Opens a zarr folder or zip as columns. zarr does the decoding."""

import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from relive._util.casting import Array
from relive.errors import needs
from relive.io.lazy import ReadNext, Streamed
from relive.io.messages import within

HEADERS = (".zarray", "zarr.json")  # of an array, in formats 2 and 3
ENDS = "meta/episode_ends"


def is_zarr(path: Path) -> bool:
    """Tells whether a folder or a zip file has a zarr group at its top."""
    names = (".zgroup", "zarr.json")
    if path.is_dir():
        return any((path / name).is_file() for name in names)
    try:
        with zipfile.ZipFile(path) as archive:
            return not set(names).isdisjoint(archive.namelist())
    except (zipfile.BadZipFile, OSError):
        return False


@contextmanager
def zarr_arrays(path: Path) -> Iterator[dict[str, Callable[[], Streamed]]]:
    """Gives a function that opens each array, so that one that isn't used needs no codec."""
    with needs("zarr", "zarr"):
        from zarr.storage import LocalStore, ZipStore
    with ExitStack() as stack:
        store: Any
        root: Path | zipfile.Path
        if path.is_dir():
            store, root = LocalStore(path, read_only=True), path
            files = {
                Path(folder, name).relative_to(path).as_posix()
                for folder, _, names in os.walk(path, followlinks=True)
                for name in names
                if os.path.exists(os.path.join(folder, name))  # a link may lead nowhere
            }
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            store = ZipStore(path, mode="r")
            stack.callback(_close, store)
            root, files = zipfile.Path(archive), set(archive.namelist())

        def opener(name: str, header: Any) -> Callable[[], Streamed]:
            return lambda: _column(store, root, name, header, files)

        arrays = {}
        for file in sorted(file for file in files if file.rpartition("/")[2] in HEADERS):
            with within(file):
                header = json.loads((root / file).read_bytes())
            if "shape" in header:
                name = file.rpartition("/")[0]
                arrays[name] = opener(name, header)
        yield arrays


def _close(store: Any) -> None:
    with suppress(AttributeError):  # which a zip store raises if nothing has been read from it
        store.close()


def _column(store: Any, root: Any, name: str, header: Any, files: set[str]) -> Streamed:
    import zarr

    if "pickle" in json.dumps([header.get(key) for key in ("compressor", "filters", "codecs")]):
        raise ValueError(f"{name}: these are pickled objects, which relive never loads")
    try:
        array: Any = zarr.open_array(store, path=name, mode="r", zarr_format=header["zarr_format"])
    except (ValueError, KeyError, TypeError) as error:
        advice = ""
        if "imagecodecs" in str(error):
            advice = ". Install imagecodecs, and call imagecodecs.numcodecs.register_codecs() first"
        raise ValueError(f"{name}: zarr can't open this array: {error}{advice}") from error
    if not array.shape:
        raise ValueError(f"{name}: expected a row for each step, got a single value")
    outermost = header.get("compressor") or (header.get("codecs") or [{}])[-1]
    is_blosc = "blosc" in (outermost.get("id"), outermost.get("name"))
    chunks = array.shards or array.chunks
    counts = [-(-size // chunk) for size, chunk in zip(array.shape, chunks, strict=True)]

    def file_of(index: tuple[int, ...]) -> str:
        return f"{name}/{array.metadata.encode_chunk_key(index)}"

    # zarr itself would give the fill value for a chunk that is missing.
    for file in map(file_of, itertools.product(*map(range, counts))):
        if file not in files:
            raise ValueError(
                f"{file}: this chunk is missing. If its writer left it out because it holds only "
                f"{array.fill_value}, read dict(zarr.open(...).members(None)) in place of the path"
            )

    def decoded(first: int, stop: int) -> Array:
        """Reads the rows in these chunks along the first axis."""
        indices = list(itertools.product(range(first, stop), *map(range, counts[1:])))
        for index in indices if is_blosc else ():
            _require_whole_blosc(root, file_of(index))
        try:
            return np.asarray(array[first * chunks[0] : stop * chunks[0]])
        except Exception:  # each codec has errors of its own
            for index in indices:
                try:
                    array[
                        tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, chunks, strict=True))
                    ]
                except Exception as error:
                    raise ValueError(
                        f"{file_of(index)}: this chunk is damaged, or was cut short: {error}"
                    ) from error
            raise

    def begin() -> ReadNext:
        done = 0

        def read_next(count: int) -> Array:
            nonlocal done
            first, done = done, min(done + -(-count // chunks[0]), counts[0])
            return decoded(first, done).astype(dtype, copy=False)

        return read_next

    dtype = np.dtype(object) if array.dtype.kind == "T" else array.dtype  # T is text
    return Streamed(array.shape, dtype, begin)


def _require_whole_blosc(root: Any, file: str) -> None:
    """Blosc trusts the length in a chunk's header, and would read past the end of a shorter one."""
    try:
        with (root / file).open("rb") as chunk:
            header = chunk.read(16)
            is_whole = len(header) == 16 and int.from_bytes(header[12:], "little") <= chunk.seek(
                0, 2
            )
    except (zipfile.BadZipFile, zlib.error, EOFError):
        is_whole = False
    if not is_whole:
        raise ValueError(f"{file}: this chunk is damaged, or was cut short")
