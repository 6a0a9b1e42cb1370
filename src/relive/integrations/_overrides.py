"""Finds the methods of a host's buffer that a user's subclass of an adapter has overridden."""

from collections.abc import Collection, Mapping


def find_overrides(kind: type, used: Collection[str], refused: Mapping[str, str]) -> frozenset[str]:
    """Returns the methods in `used` that the class overrides. Call it in `__init_subclass__`.

    Args:
        kind: The new class.
        used: The host's methods that the adapter calls if they are overridden.
        refused: Those that it never calls, each with the advice for a class that overrides it.

    Raises:
        TypeError: An override would be skipped.
    """
    adapters = [base for base in kind.__mro__ if base.__module__.startswith("relive.")]
    not_the_users = {base for adapter in adapters for base in adapter.__mro__}
    found: set[str] = set()
    for place, base in enumerate(kind.__mro__):
        if base in not_the_users:
            continue
        for name in sorted(vars(base).keys() & {*used, *refused}):
            if name in refused:
                raise TypeError(
                    f"{base.__name__} overrides {name}, which relive's buffer never calls. "
                    f"{refused[name]}"
                )
            if any(
                name in vars(earlier) for earlier in kind.__mro__[:place] if earlier in adapters
            ):
                raise TypeError(
                    f"{base.__name__}.{name} would be skipped, since relive's buffer comes first "
                    f"among the bases of {kind.__name__}. Put {base.__name__} before it"
                )
            found.add(name)
    return frozenset(found)
