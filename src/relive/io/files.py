"""Opens a file as a mapping from names to columns, or to groups of them."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from relive._checkpoint.folder.manifest import NAME as FOLDER_MANIFEST
from relive._checkpoint.manifest import NAME
from relive._checkpoint.zip_file import LOCAL_HEADER
from relive.errors import needs
from relive.io.csv_files import read_csv
from relive.io.lazy import npy_member
from relive.io.messages import WAY_IN
from relive.io.other_formats import refusal, refuse_other_file
from relive.io.tables import read_parquet

CSV_SUFFIXES = {".csv", ".tsv"}


def kind_of(path: Path) -> str | None:
    """Tells a file's format by its first bytes, which even an incomplete file has."""
    if path.is_dir():
        return "checkpoint" if (path / FOLDER_MANIFEST).exists() else "folder"
    with path.open("rb") as file:
        start = file.read(1024)
    if start[: LOCAL_HEADER.size + len(NAME)].endswith(NAME.encode()):
        return "checkpoint"
    signs = {
        b"PK\3\4": "npz",
        b"PK\5\6": "npz",
        b"PAR1": "parquet",
        b"\x80": "pickle",
        b"version https://git-lfs": "LFS",
    }
    for sign, kind in signs.items():
        if start.startswith(sign):
            return kind
    if not start:
        return None
    if b"\x89HDF" in (start[:4], start[512:516]) or path.suffix.lower() in (".h5", ".hdf5"):
        return "hdf5"
    return "csv" if CSV_SUFFIXES & {suffix.lower() for suffix in path.suffixes} else None


@contextmanager
def opened(path: Path, as_table: bool = False) -> Iterator[Mapping[str, Any]]:
    kind = kind_of(path)
    if not path.stat().st_size:
        raise ValueError("the file is empty")
    if kind is None and not as_table:
        refuse_other_file(path)
    if kind == "npz":
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                if any(name.endswith("/data.pkl") for name in archive.namelist()):
                    raise refusal("a pickle from torch.save")
                yield {name.removesuffix(".npy"): npy_member(archive, name) for name in names}
        except (zipfile.BadZipFile, EOFError, zlib.error) as error:
            raise ValueError(f"the file is damaged, or was cut short: {error}") from error
    elif kind == "parquet":
        with read_parquet(path) as table:
            yield table
    elif kind == "csv" or (as_table and kind is None):
        yield read_csv(path)
    elif kind == "LFS":
        raise ValueError("this is a Git LFS pointer, and not the data: run `git lfs pull`")
    elif kind == "pickle":
        raise ValueError(
            "this is a pickle, which relive never loads. If you trust it, load it yourself and "
            "pass a dict of arrays"
        )
    else:
        with _hdf5(path) as groups:
            yield groups


def _hdf5(path: Path) -> Any:
    with needs("h5py", "hdf5"):
        import h5py
    if not h5py.is_hdf5(path):
        raise ValueError(
            "this is neither an HDF5 nor an .npz file, nor parquet. A CSV file needs its suffix, "
            f"or layout='table'. Any other format isn't read. {WAY_IN}"
        )
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise OSError(f"{path} is damaged, or was cut short: {error}") from error


def by_number(name: Any) -> list[Any]:
    """Makes a key for sorting, under which `demo_2` comes before `demo_10`."""
    parts = re.split(r"([0-9]+)", str(name))  # text and digits take turns
    return [int(part) if at % 2 else part for at, part in enumerate(parts)]
