"""The docs' code runs, their links lead somewhere, and the reference is whole."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import lightning_mixedprec

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (script := tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    assert runpy.run_path(str(script), run_name="page").keys() & set(lightning_mixedprec.__all__)


@pytest.mark.cpu_only
def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors_of(linked)), f"{page.name}: {target}#{anchor}"
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text(encoding="utf-8")] == []


@pytest.mark.parametrize("name", lightning_mixedprec.__all__)
@pytest.mark.cpu_only
def test_every_public_name_and_argument_is_documented(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert f"`{name}" in (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    parameters = inspect.signature(getattr(lightning_mixedprec, name)).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    assert [argument for argument in named if not re.search(rf"\b{argument}\b", manual)] == []
