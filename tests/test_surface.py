"""Every public name, argument and flag. Programs are written against them, so a line may be added but not removed.

After an addition, rewrite the list with `python tests/test_surface.py`.
"""

import enum
import importlib
import inspect
import re
import sys

from support import ROOT, TESTS, run

LIST = TESTS / "surface.txt"
# Programs receive these, and do not make them.
NOT_CONSTRUCTED = {
    "Access",
    "Batch",
    "Block",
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
    for member in sorted(
        {each for base in ours for each in (*vars(base), *vars(base).get("__annotations__", ()))}
    ):
        if not member.startswith("_") or member in ("__enter__", "__len__", "__getitem__"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) and member[0] != '_' else ''}"


def python_names():
    import mpool

    mpool.Runtime([]).finalize()  # The kernels stand in for some methods from here on.
    for module in map(importlib.import_module, ["btl", "leakcheck", "mpool", "mpool.jit"]):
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
    yield from (f"setting {name}" for name in mpool._settings.SETTINGS)


def flags():
    from mpool._cli import COMMANDS, command_parser

    for command in sorted(COMMANDS):
        for action in command_parser(command)._actions:
            yield f"mpool {command} {' '.join(action.option_strings) or action.dest}"
    usage = run([sys.executable, "-m", "leakcheck", "--help"]).stdout
    yield from (f"leakcheck {flag}" for flag in re.findall(r"^  (--[\w-]+)", usage, re.M))
    for plugin in sorted(ROOT.glob("*/_pytest_plugin.py")):
        yield from (
            f"pytest {name}" for name in re.findall(r'add(?:option|ini)\(\s*"([\w-]+)"', plugin.read_text())
        )


def report_fields():
    from leakcheck._findings import Error, Frame, Leak

    only_for_the_command = {"processes", "suppressed_by", "library", "address"}
    for record in (Leak, Error, Frame):
        fields = [field for field in record._fields if field not in only_for_the_command]
        yield from (f"report {record.__name__.lower()}.{field}" for field in fields)


def hints():
    from btl._discovery import RULES

    return [f"hint {name}" for name in RULES]


def scenario_steps():
    from mpool._scenario.language import FORMS, usage

    for name, form in FORMS.items():
        yield " ".join(["step", usage(name), *(f"{option}=" for option in form.readers())])


def surface():
    return [*python_names(), *flags(), *report_fields(), *hints(), *scenario_steps()]


def test_the_surface_is_as_listed():
    assert surface() == LIST.read_text().splitlines()


def test_every_other_module_is_private():
    public = [path for package in ("btl", "leakcheck", "mpool") for path in (ROOT / package).iterdir()]
    names = {path.name for path in public if not path.name.startswith("_")}
    assert names == {"btl.h", "jit.py", "mpool.h", "py.typed"}


if __name__ == "__main__":
    LIST.write_text("\n".join(surface()) + "\n")
