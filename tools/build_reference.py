"""Writes docs/reference/: the public names as griffe reads them from the source, and the commands' own help.

The pages are plain Markdown and are committed, so that a checkout and a git host show them too.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/reference"
MODULES = ("mpool", "mpool.jit", "mpool.prometheus", "btl", "leakcheck")
NOTICE = "<!-- `make docs` writes this page. Edit the docstring or help that it comes from. -->"
WIDTH = 80
# Programs receive these and do not make them, so their constructors are not shown.
RECEIVED = {
    "Batch",
    "Block",
    "Heap",
    "Inventory",
    "InventoryRow",
    "Offer",
    "Pool",
    "Registration",
    "Report",
    "Stats",
    "Transfer",
    "Window",
}


def prose(thing: griffe.Object | griffe.Alias) -> str:
    return thing.docstring.value if thing.docstring else ""


def parameters(function: griffe.Function) -> Iterator[str]:
    kinds, is_starred = griffe.ParameterKind, False
    for each in function.parameters:
        if each.name in ("self", "cls"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind, "")
        if each.kind is kinds.keyword_only and not is_starred:
            yield "*"
        is_starred |= each.kind in (kinds.keyword_only, kinds.var_positional)
        annotation = f": {each.annotation}" if each.annotation else ""
        default = each.default
        if (
            isinstance(default, griffe.ExprName) and default.name.isupper()
        ):  # A reader cannot look up a private constant.
            default = function.modules_collection[default.canonical_path].value
        yield f"{stars}{each.name}{annotation}{f' = {default}' if default and not stars else ''}"


def code_of_call(name: str, listed: list[str], result: str) -> str:
    text = f"{name}({', '.join(listed)}){result}"
    if len(text) > WIDTH:
        text = "".join([f"{name}(\n", *(f"    {each},\n" for each in listed), f"){result}"])
    return f"```py\n{text}\n```"


def signature(name: str, function: griffe.Function) -> str:
    result = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    return code_of_call(name, list(parameters(function)), result)


def class_entry(cls: griffe.Alias, public: dict[str, str]) -> Iterator[str]:
    """What comes from a private base is shown as the class's own. What comes from a public one is left to that."""
    bases = [base for base in cls.mro() if base.path in public]
    constructor = cls.all_members.get("__init__")
    if constructor and cls.name not in RECEIVED:
        yield signature(cls.name, constructor)
    elif "NamedTuple" in map(str, cls.bases) and cls.name not in RECEIVED:
        listed = (each for each in cls.attributes.values() if each.annotation)
        words = (f"{each.name}: {each.annotation}{f' = {each.value}' * bool(each.value)}" for each in listed)
        yield code_of_call(cls.name, list(words), "")
    yield prose(cls)
    parents = [public[base.path] for base in bases[:1]]
    parents += [str(base) for base in cls.bases if re.fullmatch(r"\w*(Error|Exception)", str(base))]
    if parents:
        yield f"It derives from {' and '.join(f'`{name}`' for name in dict.fromkeys(parents))}."
    members = {
        name: member
        for name, member in (cls.members | cls.all_members).items()
        if not name.startswith("_")
        and (
            not any(name in base.all_members for base in bases)
            or (name in cls.members and member.docstring is not None)
        )
    }
    fields = [
        name
        for name, member in members.items()
        if member.is_attribute and not member.docstring and "property" not in member.labels
    ]
    if fields:
        yield f"Attributes: {', '.join(f'`{name}`' for name in fields)}."
    for name, member in members.items():
        if name not in fields:
            yield f"### `{cls.name}.{name}`"
            if member.is_function:
                yield signature(name, member)
            yield prose(member)


def module_page(module: griffe.Module) -> Iterator[str]:
    members = {name: module[name] for name in sorted(map(str, module.exports), key=str.lower)}
    public = {member.canonical_path: name for name, member in members.items() if not name.isupper()}
    summary, *paragraphs = prose(module).split("\n\n")
    # A constant has no docstring of its own, so its module's has a paragraph that begins with its name.
    constants = {text.split("`")[1]: text for text in paragraphs if re.match(r"`[A-Z_]+`", text)}
    yield f"# `{module.path}`"
    yield summary
    if not module.is_init_module:  # A package's docstring goes on to describe its private folders.
        yield from (text for text in paragraphs if text not in constants.values())
    for name, member in members.items():
        yield f"## `{name}`"
        if name.isupper():
            yield constants.get(name, "")
            continue
        if member.is_class:
            yield from class_entry(member, public)
            continue
        if member.is_function:
            yield signature(name, member)
        yield prose(member)


def table(heads: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in [heads, ("---", "---"), *rows])


def option_row(action: argparse.Action) -> tuple[str, str]:
    """argparse's own layout differs between versions of Python, so its help is not used as it is."""
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    words = f"{', '.join(action.option_strings)} {value}".strip()
    return f"`{words}`", ((action.help or "") % vars(action)).replace("*", r"\*")


def commands_page() -> Iterator[str]:
    from mpool._tools.command import COMMANDS, command_parser
    from mpool._tools.scenario.parse.language import FORMS, usage

    yield "# Commands"
    yield "## `leakcheck`"
    text = subprocess.check_output([sys.executable, "-m", "leakcheck", "--help"], text=True, cwd=ROOT)
    yield f"```text\n{text}```"
    for name in COMMANDS:
        parser = command_parser(name)
        yield f"## `{parser.prog}`"
        yield str(parser.description)
        actions = vars(parser)["_actions"]
        yield table(("Argument", "Meaning"), [option_row(each) for each in actions if each.dest != "help"])
    yield "## Scenario steps"
    yield "[The language](../scenarios.md#the-language) says what each step does."
    yield table(
        ("Step", "Options"),
        [(f"`{usage(name)}`", ", ".join(f"`{each}`" for each in FORMS[name].readers())) for name in FORMS],
    )


def pages() -> dict[str, str]:
    loader = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False)
    for name in MODULES:
        if "." not in name:
            loader.load(name)
    parts = {name: module_page(loader.modules_collection[name]) for name in MODULES}
    parts["commands"] = commands_page()
    return {f"{name}.md": "\n\n".join([NOTICE, *filter(None, page)]) + "\n" for name, page in parts.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else FOLDER
    folder.mkdir(exist_ok=True)
    for file, text in pages().items():
        (folder / file).write_text(text)
