"""HTML and SVG elements, in which any plain string is text."""

import html

from safelaunch.cli.console import printable


class Markup(str):
    """What is not to be escaped."""


def _escaped(value: object) -> str:
    return value if isinstance(value, Markup) else html.escape(printable(str(value)))


def element(tag: str, /, *children: str, **attributes: object) -> Markup:
    """`aria_label` stands for aria-label, and `class_` for class."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escaped(value)}"'
        for name, value in attributes.items()
    )
    return Markup(f"<{tag}{written}>{''.join(map(_escaped, children))}</{tag}>")


def percent(share: float) -> str:
    return f"{100 * share:.2f}%"
