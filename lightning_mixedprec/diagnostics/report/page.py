"""One self-contained HTML page. It is built as a tree, so no text is ever read as markup, and it has no script."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from lightning_mixedprec.diagnostics.report.text import printable


def element(tag: str, *content: Element | str, **attributes: object) -> Element:
    """`class_` stands for `class`, and `stroke_width` for `stroke-width`."""
    named = {name.rstrip("_").replace("_", "-"): value for name, value in attributes.items()}
    made = Element(
        tag, {name: f"{value:.1f}" if isinstance(value, float) else str(value) for name, value in named.items()}
    )
    for part in content:
        if not isinstance(part, str):
            made.append(part)
        elif len(made):
            made[-1].tail = (made[-1].tail or "") + printable(part)
        else:
            made.text = (made.text or "") + printable(part)
    return made


def html_table(header: Sequence[str], rows: Iterable[Sequence[Element | str]], name: str) -> Element:
    head = element("thead", element("tr", *(element("th", title) for title in header)))
    body = element("tbody", *(element("tr", *(element("td", cell) for cell in row)) for row in rows))
    return element("div", element("table", head, body, id=name), class_="scroll")


def page(title: str, *content: Element) -> str:
    style = element("style")
    style.text = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", http_equiv="Content-Security-Policy", content="default-src 'none'; style-src 'unsafe-inline'"),
        element("title", title),
        style,
    )
    root = element("html", head, element("body", element("h1", title), *content), lang="en")
    return f"<!DOCTYPE html>\n{tostring(root, encoding='unicode', method='html')}\n"
