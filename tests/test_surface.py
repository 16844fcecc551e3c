"""The names that the released manual shows still exist, and every public name is in today's manual.

For a release, `PYTHONPATH=tests python tests/test_surface.py > tests/released/names-VERSION.txt` lists its names.
"""

import enum
import importlib
import inspect
import re
import sys
import tomllib

from support import ROOT, TESTS, run

# Released names that are gone because users gain by it. CHANGELOG.md gives the upgrade step for each.
REMOVED = set()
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


def parameters(name, function):
    """Each parameter under its name if a caller may name it, and under its place if a caller need not."""
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, parameter in enumerate(listed, 1):
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} #{place} {parameter.name}"
        elif parameter.kind == parameter.KEYWORD_ONLY:
            yield f"{name} {parameter.name}="


def members(name, cls):
    if issubclass(cls, enum.Enum):
        yield from (f"{name}.{member} is {int(value)}" for member, value in cls.__members__.items())
        return
    ours = [
        base for base in cls.__mro__ if base.__module__.partition(".")[0] in ("btl", "leakcheck", "mpool")
    ]
    for member in sorted({each for base in ours for each in (*vars(base), *inspect.get_annotations(base))}):
        if not member.startswith("_") or member in ("__enter__", "__len__", "__getitem__"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(cls, member, None)) and member[0] != "_":
                yield from parameters(f"{name}.{member}", value)


def python_names():
    import mpool

    mpool.Runtime([]).finalize()  # The kernels stand in for some methods from here on.
    for module in map(
        importlib.import_module, ["btl", "leakcheck", "mpool", "mpool.jit", "mpool.prometheus"]
    ):
        for name in sorted(module.__all__):
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isclass(value):
                bases = (base for base in value.__mro__[1:] if issubclass(base, Exception))
                yield from (f"{name} is a {base.__name__}" for base in bases)
                if inspect.isfunction(value.__init__) and value.__name__ not in NOT_CONSTRUCTED:
                    yield from parameters(name, value.__init__)
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)
    with mpool.Runtime([]) as runtime:
        yield from (f"stat {name}" for name in runtime.stats())
    yield from (f"setting {name}" for name in mpool._base.settings.SETTINGS)


def flags():
    from mpool._tools.command import COMMANDS, command_parser

    for command in sorted(COMMANDS):
        for action in command_parser(command)._actions:
            yield from (f"mpool {command} {flag}" for flag in action.option_strings if flag != "-h")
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
    from mpool._tools.scenario.parse.language import FORMS

    for name, form in FORMS.items():
        yield f"step {name}"
        yield from (f"step {name} {option}=" for option in form.readers())


def surface():
    return [*python_names(), *flags(), *report_fields(), *hints(), *scenario_steps()]


def not_in_the_manual(names):
    """A name is in the manual if its last word is there as code. A positional parameter needs only its function."""
    pages = "".join(path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    code = " ".join(match[0] for match in re.finditer(r"^```.*?^```|`[^`]+`", pages, re.M | re.S))
    words = {*re.findall(r"[\w-]+", code), *re.findall(r"\w+", code)}

    def is_shown(name):
        word = re.findall(r"[\w-]+", re.split(" is | #", name)[0])[-1]
        # The manual gives a rule for these: a figure's peak and total, and a hint or a trait as an option.
        by_rule = re.sub("^(peak|total)_", "", word) if "stat" in name.lower() else word
        if name.startswith(("mpool info", "step")):
            by_rule = word.lstrip("-").replace("-", "_")
        return word in words or by_rule in words or word.startswith("__")

    return [name for name in names if not is_shown(name)]


def test_the_names_that_a_released_manual_shows_still_exist():
    released = {name for path in TESTS.glob("released/names-*.txt") for name in path.read_text().splitlines()}
    today = set(surface())
    # A parameter that could only be named may now have a place too.
    today |= {re.sub(r"#\d+ (\w+)", r"\1=", name) for name in today}
    assert released and released - today == REMOVED


def test_every_public_name_is_in_the_manual():
    assert not_in_the_manual(surface()) == []


def test_every_other_module_is_private():
    public = [path for package in ("btl", "leakcheck", "mpool") for path in (ROOT / package).iterdir()]
    names = {path.name for path in public if not path.name.startswith("_")}
    assert names == {"btl.h", "jit.py", "mpool.h", "prometheus.py", "py.typed"}


if __name__ == "__main__":
    print(*surface(), sep="\n")
