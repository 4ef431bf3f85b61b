"""The manual's code runs and prints what it shows, its links lead somewhere, and its reference is whole."""

import contextlib
import inspect
import io
import logging
import re
import runpy
import sys
import types
from pathlib import Path

import lightning as L
import pytest
import torch.distributed as dist
from lightning_utilities.core import rank_zero

import lightning_mixedprec
from lightning_mixedprec.cli import main

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks_of(page):
    return FENCED.findall(page.read_text(encoding="utf-8"))


def code_of(page):
    return "\n".join(code for language, code in blocks_of(page) if language == "python")


def prose_of(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_of(page) and page != TUTORIAL],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = tmp_path / "page.py"
    # The pages take every GPU, and Lightning would start pytest again for each.
    script.write_text(code_of(page).replace("L.Trainer(", "one_device("), encoding="utf-8")
    names = runpy.run_path(str(script), {"one_device": one_device}, run_name="page")
    assert names.keys() & set(lightning_mixedprec.__all__)


def one_device(**arguments):
    return L.Trainer(**{"devices": 1, **arguments})


def screen_of(language, code, model, folder):
    """What a step of the tutorial prints, with the error that ends it."""
    screen = io.StringIO()
    logger = logging.Logger("screen")
    logger.addHandler(logging.StreamHandler(screen))
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(screen):
        patch.chdir(folder)
        patch.setitem(sys.modules, "model", types.ModuleType("model"))
        patch.setattr(rank_zero, "log", logger)
        exec(model, vars(sys.modules["model"]))
        try:
            if language == "sh":
                assert main(code.split()[1:]) == 0
            else:
                exec(code, {})
        except Exception as error:
            if '"bf16-true"' not in code:
                raise
            print(f"{type(error).__name__}: {error}")
    if dist.is_initialized():
        dist.barrier()
    return screen.getvalue()


def without_numbers(text):
    return re.sub(r"\d+(\.\d+)?", "#", text)


@pytest.mark.cpu_only
def test_the_tutorial_shows_what_it_prints(ranks, tmp_path):
    _install, (_, model), *steps = blocks_of(TUTORIAL)
    losses = []
    for (language, code), (_, shown) in zip(steps[::2], steps[1::2], strict=True):
        step = (language, code, model, tmp_path)
        printed = ranks(2, screen_of, *step)[0] if "devices=2" in code else screen_of(*step)
        for line in shown.splitlines():
            assert without_numbers(line) in without_numbers(printed.replace(str(tmp_path), "...")), printed
        losses += map(float, re.findall(r"Loss: ([\d.]+)", printed))
    under_ddp, sharded = losses
    assert sharded == pytest.approx(under_ddp, rel=0.05)


@pytest.mark.cpu_only
def test_links_lead_somewhere_and_the_index_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors_of(linked)), f"{page.name}: {target}#{anchor}"
    listed = {ROOT / "docs" / target for target in re.findall(r"\]\(([^)#]*)", prose_of(ROOT / "docs/index.md"))}
    assert set(PAGES[1:]) - listed == {ROOT / "docs/index.md"}


@pytest.mark.cpu_only
def test_the_pages_that_messages_name_exist():
    sources = [*(ROOT / "lightning_mixedprec").rglob("*.py"), *(ROOT / "examples").glob("*.py")]
    named = {page for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source.read_text(encoding="utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


@pytest.fixture(scope="module")
def make_api():
    return types.SimpleNamespace(**runpy.run_path(str(ROOT / "docs/make_api.py")))


@pytest.mark.parametrize("name", lightning_mixedprec.__all__)
@pytest.mark.cpu_only
def test_every_public_name_and_argument_is_documented(name, make_api):
    public = getattr(lightning_mixedprec, name)
    described = {argument for argument, meaning in make_api.meanings(public).items() if meaning}
    assert described == set(inspect.signature(public).parameters)
    assert name in make_api.DETAILS


@pytest.mark.cpu_only
def test_the_api_page_is_current(make_api):
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.page(), "Run: python docs/make_api.py"
