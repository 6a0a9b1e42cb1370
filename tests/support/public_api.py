"""Lists the public names and signatures. tests/api has them as released, and may only gain.

python tests/support/public_api.py relive > tests/api/relive.txt
"""

import importlib
import inspect
import sys
from pathlib import Path


def signature(function):
    plain = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in plain.parameters.values()]
    return plain.replace(parameters=parameters, return_annotation=plain.empty)


def members(kind):
    """What relive itself defines, and not what a host's base class does."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("relive")]
    for name in sorted(
        {name for base in own for name in [*vars(base), *vars(base).get("__annotations__", ())]}
    ):
        member = getattr(kind, name, None)
        if (kind.__name__, name) == ("Writer", "__init__"):  # writers come from a buffer
            continue
        if name == "__init__" or (name[0] != "_" and inspect.isroutine(member)):
            yield f"{name}{signature(member)}"
        elif name[0] != "_":
            yield name


def describe(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield name
            yield from (f"{name}.{member}" for member in members(value))
        else:
            yield f"{name}{signature(value)}"


def assert_pinned(module_name):
    pinned = Path(__file__).parents[1] / "api" / f"{module_name}.txt"
    assert list(describe(module_name)) == pinned.read_text().splitlines()


if __name__ == "__main__":
    print(*describe(sys.argv[1]), sep="\n")
