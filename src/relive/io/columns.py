"""Finds the column for each role in one file or group, and remembers which were used."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from relive._util.casting import BOOL, Array, cast, is_tensor, to_array
from relive._util.nests import Nest, leaves
from relive.errors import SchemaError
from relive.io.lazy import Texts, decode, is_encoded_text
from relive.io.options import Options
from relive.io.report import listed
from relive.io.tables import Table, of_cells

# Each role's usual names, as `plain` spells them. The first is D4RL's.
NAMES = {
    "obs": ("observations", "obs", "observation"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("nextobservations", "nextobs", "nextobservation", "obsnext", "newobs"),
    "terminated": (
        *("terminals", "terminations", "terminated", "terminal", "termination", "terminateds"),
        *("isterminal", "isterminated", "term"),
    ),
    "truncated": (
        *("timeouts", "truncations", "truncated", "timeout", "truncation", "truncateds"),
        *("timelimittruncated", "istruncated", "trunc"),
    ),
    "done": (
        *("dones", "done", "isdone", "donesfloat", "islast"),
        *("episodeends", "episodeend", "episodeterminals"),
    ),
    "start": ("episodestarts", "episodestart", "isfirst"),
    "episode": (
        *("episode", "episodes", "episodeid", "episodeids", "episodeindex", "episodeidx"),
        *("episodenum", "episodenumber", "ep", "epid", "epsid"),
        *("traj", "trajid", "trajidx", "trajectory", "trajectoryid"),
    ),
    "env": ("env", "envid", "envindex", "envidx", "stream", "worker", "workerid", "actorid"),
    "step": ("step", "t", "timestep", "stepindex", "frameindex"),
}
D4RL_FLAGS = ("terminals", "timeouts", "terminations", "truncations")
TASK = "task"  # a column of instructions, which layouts that keep those elsewhere are given


@lru_cache(4096)  # a dataset's groups all have the same few
def plain(name: Any) -> str:
    """A name without its case and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).lower()


class Columns:
    def __init__(self, tree: Mapping[str, Any], options: Options) -> None:
        self.tree, self.options, self.names = tree, options, list(tree)
        self.roles: dict[str, str] = {}
        self.used: set[str] = set()
        self.settled: set[str] = set()  # markers that need not agree with the ends
        self.select: Callable[[Nest], Nest] = lambda nest: nest  # puts the rows in order
        self._vectors = _numbered(self.names) if isinstance(tree, Table) else {}
        self._known: dict[str, list[str]] = {}
        for name in dict.fromkeys(
            [*(str(n).partition("/")[0] for n in self.names), *self._vectors]
        ):
            self._known.setdefault(plain(name), []).append(name)
        named = [name for names in options.keys.values() for name in _as_list(names)]
        self._spoken_for = {
            found for name in named for found in ([name] if name in tree else self.usual("", name))
        }

    def candidates(self, role: str, *usual: str) -> list[str]:
        """The columns that the caller has named for a role, or else those with a usual name."""
        if role in self.options.keys:
            return _as_list(self.options.keys[role])
        return [name for name in self.usual(role, *usual) if name not in self._spoken_for]

    def usual(self, role: str, *names: str) -> list[str]:
        spellings = map(plain, names) if names else NAMES.get(role, ())
        return [name for spelling in spellings for name in self._known.get(spelling, ())]

    def pick(self, role: str, *usual: str, required: bool = False) -> Nest | None:
        """A list or a dict of names in `keys` gives a dict."""
        names = self.candidates(role, *usual)
        if not names:
            if required:
                raise SchemaError(
                    f"{(usual or NAMES[role])[0]}: missing from the data, which has "
                    f"{listed(self.names)}. Name its column, as in keys={{{role!r}: ...}}"
                    + ". Or is there a title above the header?"
                    * isinstance(self.tree, Table)
                )
            return None
        if isinstance(named := self.options.keys.get(role), dict):
            return self.take_all(role, named)
        self.roles[role] = names[0]
        return self.take(names[0])

    def take_all(self, role: str, names: Mapping[str, str]) -> Nest:
        self.roles[role] = " + ".join(names.values())
        return {key: self.take(name) for key, name in names.items()}

    def flags(self, role: str, *usual: str) -> Array | None:
        """Columns that have the same role must agree."""
        names = self.candidates(role, *usual)
        if not usual and role not in self.options.keys:  # `check_markers` judges the others
            names = [name for name in names if name in D4RL_FLAGS or self._is_binary(name)]
        if not names:
            return None
        self.roles[role] = " + ".join(names)
        first, *others = found = [as_flags(name, self.take(name)) for name in names]
        require_rows(dict(zip(names, found, strict=True)), len(first), names[0])
        if role not in self.options.keys and any((first != other).any() for other in others):
            self.options.ambiguous(
                f"{listed(names)} disagree. Name the right one, as in "
                f"keys={{{role!r}: {names[-1]!r}}}"
            )
        return np.asarray(np.logical_or.reduce(found))

    def extras(self) -> dict[str, Nest]:
        return {name: self.take(name) for name in self.options.extras}

    def take(self, name: str) -> Nest:
        """A column or a group, a member such as `infos/qpos`, or numbered columns as a vector."""
        return self.select(self._find(name))

    def _find(self, name: str) -> Nest:
        group, _, member = name.partition("/")
        members = [key for key in self.names if str(key).startswith(f"{name}/")]  # of an .npz
        if name in self.tree:
            self.used.add(name if name in self.names else group)
            return _nest(name, self.tree[name])
        if members:
            self.used.update(members)
            return {key.removeprefix(f"{name}/"): _nest(key, self.tree[key]) for key in members}
        if name in self._vectors:
            return self._vector(name)
        if isinstance(self.tree.get(group), Mapping) and member in self.tree[group]:
            self.used.add(group)
            return _nest(name, self.tree[group][member])
        if len(alike := self._known.get(plain(name), [])) == 1 and alike != [name]:
            return self._find(alike[0])  # in another case
        raise SchemaError(f"{name}: missing from the data, which has {listed(self.names)}")

    def peek(self, name: str) -> Nest:
        """As `take`, but the column still counts as unused."""
        used = set(self.used)
        column, self.used = self.take(name), used
        return column

    def unused(self) -> list[str]:
        return [name for name in self.names if name not in self.used]

    def shape_of(self, name: str) -> tuple[int, ...]:
        """That of a group is (), as is that of a setting of the whole file."""
        return tuple(getattr(self.peek(name), "shape", ()))

    def is_per_row(self, name: str) -> bool:
        """Whether a column has one value for each action."""
        shape, actions = self.shape_of(name), self.candidates("action")
        rows = self.shape_of(actions[0])[:1] if actions else ()
        return bool(shape) and shape[1:] in ((), (1,)) and rows in ((), shape[:1])

    def _is_binary(self, name: str) -> bool:
        if isinstance(self.tree, Table):  # there any other value is a fault
            return True
        return self.is_per_row(name) and bool(np.isin(self.peek(name)[:], (0, 1)).all())

    def _vector(self, name: str) -> Array:
        numbered = self._vectors[name]
        numbers = [number for number, _ in numbered]
        if numbers != list(range(numbers[0], numbers[0] + len(numbers))) or numbers[0] > 1:
            raise SchemaError(
                f"{name}: its columns are numbered {listed(numbers)}, with a gap or a repeat"
            )
        self.used.update(column for _, column in numbered)
        return np.stack([to_array(column, self.tree[column][:]) for _, column in numbered], 1)


def per_row(name: str, column: Any) -> Array:
    values = to_array(name, column if isinstance(column, dict) or not column.shape else column[:])
    if not values.ndim or values.size != len(values):
        raise SchemaError(f"{name}: expected one value for each row, got shape {values.shape}")
    return values.reshape(-1)


def as_flags(name: str, column: Any) -> Array:
    values = per_row(name, column)
    try:
        return cast(name, values, BOOL).copy()
    except SchemaError as error:
        raise SchemaError(f"{error} in row {((values != 0) & (values != 1)).argmax()}") from None


def count_rows(name: str, nest: Nest) -> int:
    shape = next((leaf.shape for leaf in leaves(nest)), ())
    if not shape or not shape[0]:
        raise SchemaError(f"{name}: expected at least one row")
    return int(shape[0])


def require_rows(columns: Mapping[str, Nest], count: int, reason: str) -> None:
    for name, nest in columns.items():
        for leaf in leaves(() if nest is None else nest):
            if tuple(leaf.shape[:1]) != (count,):
                raise SchemaError(
                    f"{name}: expected as many rows as {reason} has, {count:,}, "
                    f"got shape {leaf.shape}"
                )


def _as_list(names: str | dict[str, str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list((names or {}).values())


def _numbered(names: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """`obs_0`, `obs_1` and so on, under `obs`."""
    vectors: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?[^\W_\d])[ _.\[-]*([0-9]+)\]?", name):
            vectors.setdefault(match[1], []).append((int(match[2]), name))
    return {stem: sorted(numbered) for stem, numbered in vectors.items()}


def _nest(name: str, node: Any) -> Nest:
    if isinstance(node, Mapping):
        return {key: _nest(f"{name}/{key}", node[key]) for key in node}
    if is_tensor(node):
        return to_array(name, node)
    if is_encoded_text(node):
        return Texts(node, partial(decode, name))
    if hasattr(node, "shape") and not hasattr(node, "iloc") and not isinstance(node, np.ndarray):
        return node
    try:
        array = np.asarray(node)  # of a pandas column too, so that rows go by position
    except ValueError:  # its rows differ in length
        array = np.fromiter(node, object, len(node))
    return of_cells(name, array) if array.dtype == object and array.ndim == 1 else array
