"""XML helpers. ElementTree escapes markup, but lets through control characters that XML forbids."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from leakcheck._report.text import printable


def add_text(parent: Element, /, **children: object) -> None:
    for tag, value in children.items():
        SubElement(parent, tag).text = printable(str(value))


def document(root: Element) -> str:
    indent(root)
    body = tostring(root, "unicode", short_empty_elements=False)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'
