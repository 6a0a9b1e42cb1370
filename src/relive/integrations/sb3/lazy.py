"""One of SB3's arrays, of which only the entries that are indexed are built."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from relive._util.casting import Array

Read = Callable[[Array], Array]  # gives a value for each id, and a blank one for the id -1


class LazyArray(NDArrayOperatorsMixin):
    """What a subclass's `_get_samples` finds as `self.observations`, and as the other arrays.

    An index of rows and envs, as in `[rows, envs, :]`, reads just those steps. For any other use it
    builds the whole array.
    """

    def __init__(self, adapter: Any, read: Read) -> None:
        self._adapter, self._read = adapter, read

    @cached_property
    def _whole(self) -> Array:
        whole: Array = self._adapter._whole_array(self._read)
        return whole

    @property
    def shape(self) -> tuple[int, ...]:
        return self._adapter.buffer_size, self._adapter.n_envs, *self._blank().shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._blank().dtype

    def __getitem__(self, index: Any) -> Any:
        entries = index if isinstance(index, tuple) else (index,)
        places = [np.asarray(entry) for entry in entries[:2]]
        is_plain = all(entry is ... or isinstance(entry, slice) for entry in entries[2:])
        if not (places and is_plain and all(place.dtype.kind in "iu" for place in places)):
            return self._whole[index]
        if len(places) == 1:
            places = [places[0][..., None], np.arange(self._adapter.n_envs)]
        ids = np.asarray(self._adapter._ids_at(*places))
        values = self._read(np.where(self._adapter._is_stored(ids), ids, -1).ravel())
        values = values.reshape(ids.shape + values.shape[1:])
        return values[(slice(None),) * ids.ndim + entries[2:]]

    def __setitem__(self, index: Any, values: Any) -> None:
        self._whole[index] = values  # raises, since that is read-only

    def __len__(self) -> int:
        return int(self._adapter.buffer_size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._whole, dtype) if copy else np.asarray(self._whole, dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def _blank(self) -> Array:
        return self._read(np.array([-1]))
