"""Lists the public names and signatures. tests/api has them as released, and may only gain.

    PYTHONPATH=tests:examples python -m support.public_api relive > tests/api/relive.txt

In place of a module, `handed-out` and `handed-out-by-ray` list the types that users get from calls
and never import, and `documented` lists the names that the manual shows.
"""

import importlib
import inspect
import pkgutil
import re
import sys

import relive
from support.pages import PAGES
from support.paths import ROOT

PROTOCOLS = {
    f"__{name}__" for name in ("contains", "enter", "eq", "exit", "getitem", "iter", "len", "next")
}
HOSTS = ("agilerl", "ding")


def signature(function):
    plain = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in plain.parameters.values()]
    return plain.replace(parameters=parameters, return_annotation=plain.empty)


def members(kind, constructor=True):
    """What relive itself defines, and not what a host's base class does."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("relive")]
    standard = [b for b in kind.__mro__ if b is tuple or b.__module__ == "collections.abc"]
    names = {name for base in own for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(names | {name for base in standard for name in PROTOCOLS & {*vars(base)}}):
        member = getattr(kind, name, None)
        if name in PROTOCOLS and member is not None:
            yield name
        elif (name == "__init__" and constructor) or (name[0] != "_" and inspect.isroutine(member)):
            yield f"{name}{signature(member)}"
        elif name[0] != "_":
            yield name


def describe_class(name, kind, constructor):
    return [name, *(f"{name}.{member}" for member in members(kind, constructor))]


def describe_module(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(name, value, name != "Writer")  # those come from a buffer
        else:
            yield f"{name}{signature(value)}"


def describe_instances(**instances):
    """Where these types are defined, and how they are built, is private."""
    for name, instance in instances.items():
        yield from describe_class(name, type(instance), constructor=False)


def handed_out():
    buffer = relive.Buffer(1, schema=relive.Schema.from_example(0.0, 0))
    with buffer.batches(1) as batches:
        lines = describe_instances(
            Batches=batches, Episodes=buffer.episodes(), Field=buffer.schema.fields["obs"]
        )
        # A field describes an array. These two are how the library checks a write.
        return [x for x in lines if not x.startswith(("Field.check_shape(", "Field.convert("))]


def handed_out_by_ray():
    from relive.integrations.ray import RemoteBuffer

    with RemoteBuffer(1) as buffer, buffer.writer() as writer:
        return list(describe_instances(RemoteStats=buffer.stats(), RemoteWriter=writer))


def names_in(text):
    """The dotted names and imports, wherever they stand: prose, tables, code, diffs or `:::`."""
    names = set(re.findall(r"(?<![\w./-])relive(?:\.[A-Za-z_]\w*)+", text))
    for module, imported in re.findall(r"from (relive[\w.]*) import (\([^)]*\)|[\w, ]+)", text):
        names |= {f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", imported)}
    return names


def documented():
    pages = [page for page in PAGES if page.name != "CONTRIBUTING.md"]
    return sorted(set().union(*(names_in(page.read_text()) for page in pages)))


LISTS = {"handed-out": handed_out, "handed-out-by-ray": handed_out_by_ray, "documented": documented}


def describe(name):
    return list(LISTS[name]() if name in LISTS else describe_module(name))


def pinned(name):
    return (ROOT / "tests/api" / f"{name}.txt").read_text().splitlines()


def assert_pinned(name):
    assert describe(name) == pinned(name)


def host_of(name):
    return next((host for host in HOSTS if name.startswith(f"relive.integrations.{host}")), None)


def assert_documented_names_resolve(host=None):
    """Those that the manual has ever shown, and that need this host's environment or none."""
    names = [name for name in pinned("documented") if host_of(name) == host]
    assert names
    for name in names:
        pkgutil.resolve_name(name)


if __name__ == "__main__":
    if sys.argv[1] == "handed-out-by-ray":
        from local_ray import start_local_ray

        start_local_ray()
    print(*describe(sys.argv[1]), sep="\n")
