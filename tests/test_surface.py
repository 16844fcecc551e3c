"""Every public name, argument and flag. Programs are written against them, so they may grow but not shrink.

surface.txt is the released surface, and is never edited. surface-added.txt lists what is new or wider since, so that
nothing becomes public by accident. After an addition, rewrite it with `python tests/test_surface.py`.
"""

import ast
import enum
import importlib
import inspect
import re
import sys
import tomllib

import pytest

from support import ROOT, TESTS, run

RELEASED = (TESTS / "surface.txt").read_text().splitlines()
ADDED = TESTS / "surface-added.txt"
# Programs receive these, and do not make them.
NOT_CONSTRUCTED = {
    "Access",
    "Batch",
    "Block",
    "Heap",
    "Inventory",
    "Pool",
    "Registration",
    "Report",
    "Stats",
    "Transfer",
    "Window",
}


def signature(function):
    parameters = [
        each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()
    ]
    text = str(inspect.Signature([each for each in parameters if each.name != "self"]))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member} = {int(value)}" for member, value in cls.__members__.items())
        return
    ours = [
        base for base in cls.__mro__ if base.__module__.partition(".")[0] in ("btl", "leakcheck", "mpool")
    ]
    for member in sorted({each for base in ours for each in (*vars(base), *inspect.get_annotations(base))}):
        if not member.startswith("_") or member in ("__enter__", "__len__", "__getitem__"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) and member[0] != '_' else ''}"


def python_names():
    import mpool

    mpool.Runtime([]).finalize()  # The kernels stand in for some methods from here on.
    for module in map(
        importlib.import_module, ["btl", "leakcheck", "mpool", "mpool.jit", "mpool.prometheus"]
    ):
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                bases = [base.__name__ for base in value.__bases__ if issubclass(base, BaseException)]
                has_own_init = inspect.isfunction(value.__init__) and value.__name__ not in NOT_CONSTRUCTED
                yield f"{name}{signature(value.__init__) if has_own_init else ''}{''.join(f' < {b}' for b in bases)}"
                yield from members(name, value)
            else:
                yield name + (signature(value) if inspect.isfunction(value) else "")
    with mpool.Runtime([]) as runtime:
        yield from (f"stat {name}" for name in runtime.stats())
    yield from (f"setting {name}" for name in mpool._base.settings.SETTINGS)


def flags():
    from mpool._tools.command import COMMANDS, command_parser

    for command in sorted(COMMANDS):
        for action in command_parser(command)._actions:
            yield f"mpool {command} {' '.join(action.option_strings) or action.dest}"
    usage = run([sys.executable, "-m", "leakcheck", "--help"]).stdout
    yield from (f"leakcheck {flag}" for flag in re.findall(r"^  (--[\w-]+)", usage, re.M))
    for module in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
        "pytest11"
    ].values():
        source = inspect.getsource(importlib.import_module(module))
        yield from (f"pytest {name}" for name in re.findall(r'add(?:option|ini)\(\s*"([\w-]+)"', source))


def report_fields():
    from leakcheck._analysis.findings import Error, Leak
    from leakcheck._ledger.stacks import Frame

    only_for_the_command = {"processes", "suppressed_by", "library", "address"}
    for record in (Leak, Error, Frame):
        fields = [field for field in record._fields if field not in only_for_the_command]
        yield from (f"report {record.__name__.lower()}.{field}" for field in fields)


def hints():
    from btl._core.discovery import RULES

    return [f"hint {name}" for name in RULES]


def scenario_steps():
    from mpool._tools.scenario.parse.language import FORMS, usage

    for name, form in FORMS.items():
        yield " ".join(["step", usage(name), *(f"{option}=" for option in form.readers())])


def surface():
    return [*python_names(), *flags(), *report_fields(), *hints(), *scenario_steps()]


def added():
    return [line for line in surface() if line not in RELEASED]


def parameters(text):
    """The positional names in order, every name's default (None if it has none), and whether it takes **more."""
    arguments = ast.parse(f"def f({text}): pass").body[0].args
    positional = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    defaults = [
        *[None] * (len(positional) - len(arguments.defaults)),
        *arguments.defaults,
        *arguments.kw_defaults,
    ]
    names = [*positional, *(each.arg for each in arguments.kwonlyargs)]
    shown = [default and ast.unparse(default) for default in defaults]
    return positional, dict(zip(names, shown, strict=True)), bool(arguments.kwarg)


def accepts_same_calls(now, then):
    (positional, defaults, more), (old_positional, old_defaults, old_more) = parameters(now), parameters(then)
    return (
        positional[: len(old_positional)] == old_positional
        and all(name in defaults and old in (None, defaults[name]) for name, old in old_defaults.items())
        and all(default for name, default in defaults.items() if name not in old_defaults)
        and more >= old_more
    )


def stands_for(now, then):
    """Whether today's line serves every program that was written against the released one."""
    if then.startswith("step "):
        usage, old_usage = ([word for word in line.split() if word[-1] != "="] for line in (now, then))
        return usage == old_usage and set(then.split()) <= set(now.split())
    shape = r"([\w.]+)(?:\((.*)\))?((?: < \w+)*)"
    new, old = re.fullmatch(shape, now), re.fullmatch(shape, then)
    if not (new and old):
        return now == then
    return (
        new[1] == old[1]
        and set(old[3].split()) <= set(new[3].split())
        and (old[2] is None or (new[2] is not None and accepts_same_calls(new[2], old[2])))
    )


def test_the_released_surface_is_still_accepted():
    today = surface()
    changed = [line for line in RELEASED if line not in today]
    assert [then for then in changed if not any(stands_for(now, then) for now in today)] == []


def test_what_was_added_since_is_listed():
    assert added() == ADDED.read_text().splitlines()


@pytest.mark.parametrize(
    ("now", "is_accepted"),
    [
        ("m.f(a, b=1, *, c=2, new=None) < Error", True),
        ("m.f(a=None, b=1, c=2) < Error < KeyError", True),
        ("m.f(a, b=1, *, c=2, new) < Error", False),
        ("m.f(a, b=5, *, c=2) < Error", False),
        ("m.f(a, *, b=1, c=2) < Error", False),
        ("m.f(renamed, b=1, *, c=2) < Error", False),
        ("m.f(a, b=1) < Error", False),
        ("m.f(a, b=1, *, c=2)", False),
        ("m.f < Error", False),
    ],
)
def test_only_a_wider_signature_stands_for_a_released_one(now, is_accepted):
    assert stands_for(now, "m.f(a, b=1, *, c=2) < Error") == is_accepted


def test_every_other_module_is_private():
    public = [path for package in ("btl", "leakcheck", "mpool") for path in (ROOT / package).iterdir()]
    names = {path.name for path in public if not path.name.startswith("_")}
    assert names == {"btl.h", "jit.py", "mpool.h", "prometheus.py", "py.typed"}


if __name__ == "__main__":
    ADDED.write_text("".join(f"{line}\n" for line in added()))
