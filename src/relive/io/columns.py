"""Finds the column for each role in one file or group."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from relive._util.casting import BOOL, Array, cast, is_tensor, to_array
from relive._util.nests import Nest, leaves, map_leaves
from relive.errors import SchemaError
from relive.io.lazy import Texts, decode, is_encoded_text, window
from relive.io.messages import WAY_IN, listed
from relive.io.options import Options
from relive.io.tables import Table, of_cells

# Each role's usual names, as `plain` spells them. A message about a missing role gives the first.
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
TASK = "task"  # the column of instructions, which a layout makes from a dataset's metadata


@lru_cache(4096)  # all groups of a dataset have the same few names
def plain(name: Any) -> str:
    """Spells a name without its case and punctuation."""
    return re.sub(r"[\W_]", "", str(name)).lower()


@dataclass(frozen=True)
class Column:
    """An array of the data, or a nest of arrays, with its name for messages and the report."""

    name: str
    values: Nest
    sources: Sequence[str] = ()  # the file's top-level entries that the values come from
    first_row: int = 0  # the file's number for the first row of `values`

    def count_rows(self) -> int:
        shape = next((leaf.shape for leaf in leaves(self.values)), ())
        if not shape or not shape[0]:
            raise SchemaError(f"{self.name}: expected at least one row")
        return int(shape[0])

    def per_row(self) -> Array:
        """Reads a column that must have one number in each row."""
        has_rows = bool(getattr(self.values, "shape", ()))
        values = to_array(self.name, self.values[:] if has_rows else self.values)
        if not values.ndim or values.size != len(values):
            raise SchemaError(
                f"{self.name}: expected one value for each row, got shape {values.shape}"
            )
        return values.reshape(-1)

    def as_flags(self) -> Array:
        values = self.per_row()
        try:
            return cast(self.name, values, BOOL)
        except SchemaError as error:
            row = ((values != 0) & (values != 1)).argmax()
            raise SchemaError(f"{error} in row {row}") from None

    def without_first_row(self) -> "Column":
        return replace(self, values=window(self.values, 1), first_row=self.first_row + 1)


Found: TypeAlias = dict[str, Column]  # by role; a role that has no column is absent


@dataclass(frozen=True)
class Columns:
    """Looks up the columns of one file or group, by role or by name. A lookup changes nothing."""

    tree: Mapping[str, Any]  # the file or the group: columns, and groups of them, by name
    options: Options
    own_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # in place of `NAMES`
    understood: Sequence[str] = ()  # entries with no role that the report doesn't list as unused
    order: Array | None = None  # the file's row numbers, sorted; None if no sorting is needed

    @cached_property
    def names(self) -> list[str]:
        return list(self.tree)

    def spelled(self, *names: str) -> list[str]:
        """Lists the columns that have one of these names, in any case and punctuation."""
        return [name for wanted in names for name in self._by_spelling.get(plain(wanted), ())]

    def usual(self, role: str) -> list[str]:
        return self.spelled(*self._usual_names(role))

    def candidates(self, role: str) -> list[str]:
        """Lists the columns that `keys` names for a role, or else those with a usual name."""
        if role in self.options.keys:
            return _as_list(self.options.keys[role])
        return [name for name in self.usual(role) if name not in self._named_in_keys]

    def find(self, *roles: str) -> Found:
        """Takes each role's first candidate, or all the columns that `keys` lists for the role."""
        found = {}
        for role in roles:
            if names := self.candidates(role):
                named = self.options.keys.get(role)
                found[role] = self.take(named if isinstance(named, dict) else names[0])
        return found

    def require(self, *roles: str) -> Found:
        for role in roles:
            if not self.candidates(role):
                raise SchemaError(
                    f"{self._missing(self._usual_names(role)[0])}. "
                    f"Name its column, as in keys={{{role!r}: ...}}"
                )
        return self.find(*roles)

    def flags(self, *roles: str) -> Found:
        """Reads each role's flag as an array of bools."""
        return {role: flag for role in roles if (flag := self._flag(role))}

    def take(self, name: str | Mapping[str, str]) -> Column:
        """Takes one column by name, or makes a dict from a mapping of new names to columns."""
        if not isinstance(name, str):
            members = {key: self.take(member) for key, member in name.items()}
            return merge(list(members.values()), {key: members[key].values for key in members})
        values, sources = self._look_up(name)
        if self.order is not None:
            values = map_leaves(partial(_reordered, self.order), values)
        return Column(name, values, sources)

    def extras(self) -> list[Column]:
        return [self.take(name) for name in self.options.extras]

    def unused(self, taken: Iterable[Column]) -> list[str]:
        used = {source for column in taken for source in column.sources}.union(self.understood)
        return [name for name in self.names if name not in used]

    def set_aside(self) -> set[str]:
        """Names the columns that `keys` ignores, and those with the usual name of a role in it."""
        overridden = [name for role in self.options.keys for name in self.usual(role)]
        return {*self.candidates("ignore"), *overridden}

    def is_per_row(self, name: str) -> bool:
        """Tells whether a column has one value for each action."""
        shape, actions = self._shape_of(name), self.candidates("action")
        rows = self._shape_of(actions[0])[:1] if actions else ()
        return bool(shape) and shape[1:] in ((), (1,)) and rows in ((), shape[:1])

    def _flag(self, role: str) -> Column | None:
        """Merges the candidates for a flag, which must agree unless `keys` lists them."""
        names, is_named = self.candidates(role), role in self.options.keys
        if not is_named and role not in self.own_names:
            # A column that has a flag's name but not its values is left to `check_markers`.
            names = [name for name in names if name in D4RL_FLAGS or self._may_be_flag(name)]
        if not names:
            return None
        columns = [self.take(name) for name in names]
        flags = [column.as_flags() for column in columns]
        require_rows(columns, len(flags[0]), names[0])
        if not is_named and any((flags[0] != other).any() for other in flags[1:]):
            raise SchemaError(
                f"{listed(names)} disagree. Name the right one, as in "
                f"keys={{{role!r}: {names[-1]!r}}}"
            )
        return merge(columns, np.logical_or.reduce(flags))

    def _look_up(self, name: str) -> tuple[Nest, list[str]]:
        """Returns the values under a name, and the top-level entries that hold them.

        The name is that of a column, a group, a member such as `infos/qpos`, or numbered columns.
        """
        group, _, member = name.partition("/")
        if name in self.tree:
            return _nest(name, self.tree[name]), [name if name in self.names else group]
        # An .npz file has no groups, only names with slashes.
        if paths := [path for path in self.names if str(path).startswith(f"{name}/")]:
            return {p.removeprefix(f"{name}/"): _nest(p, self.tree[p]) for p in paths}, paths
        if name in self._vectors:
            numbers, parts = zip(*sorted(self._vectors[name]), strict=True)
            if numbers[0] > 1 or (np.diff(numbers) != 1).any():
                raise SchemaError(
                    f"{name}: its columns are numbered {listed(numbers)}, with a gap or a repeat"
                )
            return np.stack([to_array(part, self.tree[part][:]) for part in parts], 1), list(parts)
        if isinstance(self.tree.get(group), Mapping) and member in self.tree[group]:
            return _nest(name, self.tree[group][member]), [group]
        if len(alike := self.spelled(name)) == 1 and alike != [name]:
            return self._look_up(alike[0])
        raise SchemaError(self._missing(name))

    def _missing(self, name: str) -> str:
        message = f"{name}: missing from the data, which has {listed(self.names)}"
        if not isinstance(self.tree, Table) and any(re.search(r"_0$", str(n)) for n in self.names):
            return f"{message}. An array or a group for each episode isn't read. {WAY_IN}"
        return message

    def _usual_names(self, role: str) -> Sequence[str]:
        return self.own_names.get(role) or NAMES.get(role, ())

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Returns a column's shape, or () for a group or a setting of the whole file."""
        return tuple(getattr(self._look_up(name)[0], "shape", ()))

    def _may_be_flag(self, name: str) -> bool:
        if isinstance(self.tree, Table):  # in a table, `as_flags` names the row that isn't 0 or 1
            return True
        return self.is_per_row(name) and bool(np.isin(self.take(name).values[:], (0, 1)).all())

    @cached_property
    def _vectors(self) -> dict[str, list[tuple[int, str]]]:
        """Groups a table's numbered columns: `obs` has (0, `obs_0`), (1, `obs_1`) and so on."""
        vectors: dict[str, list[tuple[int, str]]] = {}
        if isinstance(self.tree, Table):
            for name in self.names:
                if match := re.fullmatch(r"(.*?[^\W_\d])[ _.\[-]*([0-9]+)\]?", name):
                    vectors.setdefault(match[1], []).append((int(match[2]), name))
        return vectors

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        top_level = [str(name).partition("/")[0] for name in self.names]
        spellings: dict[str, list[str]] = {}
        for name in dict.fromkeys([*top_level, *self._vectors]):
            spellings.setdefault(plain(name), []).append(name)
        return spellings

    @cached_property
    def _named_in_keys(self) -> set[str]:
        named = [name for names in self.options.keys.values() for name in _as_list(names)]
        inexact = [name for name in named if name not in self.tree]
        return {*named, *self.spelled(*inexact)}


def merge(columns: Sequence[Column], values: Nest) -> Column:
    """Makes one column of values that were computed from several."""
    sources = [source for column in columns for source in column.sources]
    return Column(" + ".join(column.name for column in columns), values, sources)


def require_rows(columns: Iterable[Column], count: int, counted: str, spare: int = 0) -> None:
    """Refuses a column that has fewer than `count` rows, or more than `count + spare`."""
    for column in columns:
        for leaf in leaves(column.values):
            if not leaf.shape or not count <= leaf.shape[0] <= count + spare:
                raise SchemaError(
                    f"{column.name}: expected as many rows as {counted} has, {count:,}, "
                    f"got shape {leaf.shape}"
                )


def _as_list(names: str | dict[str, str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list((names or {}).values())


def _reordered(order: Array, leaf: Any) -> Any:
    return np.asarray(leaf[:])[order] if leaf.shape[:1] == order.shape else leaf


def _nest(name: str, node: Any) -> Nest:
    """Turns an entry of the data into a nest whose leaves have a shape and can be sliced."""
    if isinstance(node, Mapping):
        return {key: _nest(f"{name}/{key}", node[key]) for key in node}
    if is_tensor(node):
        return to_array(name, node)
    if is_encoded_text(node):
        return Texts(node, partial(decode, name))
    if hasattr(node, "shape") and not hasattr(node, "iloc") and not isinstance(node, np.ndarray):
        return node  # such as an HDF5 array, which is read a slice at a time
    try:
        array = np.asarray(node)  # a pandas column loses its index, so that rows go by position
    except ValueError:  # the rows differ in length
        array = np.fromiter(node, object, len(node))
    return of_cells(name, array) if array.dtype == object and array.ndim == 1 else array
