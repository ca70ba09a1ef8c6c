"""The Python blocks of each page of the manual run in order, as one script.

A page whose blocks are fragments has a script in `settings` that gives them their inputs and checks their results.
There `# block: WORDS` stands for the block that starts with those words. The other blocks follow the script.
"""

import doctest
import re
import runpy
import sys
import textwrap
import warnings
from pathlib import Path

import pytest

from flydsl.torch.aten.table import LOWERINGS
from tests.support.devices import on_simulator

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TARGETS = {"nvidia-instructions": "sm_90"}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def script(page):
    left, setting = blocks(page), Path(__file__).with_name("settings") / f"{page.replace('-', '_')}.py"

    def place(marker):
        (block,) = (block for block in left if block.startswith(marker[2]))
        left.remove(block)
        return textwrap.indent(block, marker[1])

    placed = re.sub(r"( *)# block: (.*)\n", place, setting.read_text(encoding="utf-8")) if setting.exists() else ""
    return "\n".join([placed, *left])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a page in an empty folder, and then takes back what it imported from there or registered."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    lowerings = dict(LOWERINGS)

    def run_page(page):
        (path := tmp_path / "page.py").write_text(script(page), encoding="utf-8")
        return runpy.run_path(str(path))

    yield run_page
    LOWERINGS.clear()
    LOWERINGS.update(lowerings)
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.mark.filterwarnings("ignore:.*was not tuned", "ignore:.*CPU simulator", "ignore:.*not timed")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page) and page != "tutorial"])
def test_a_page(page, run, monkeypatch):
    monkeypatch.setenv("FLYDSL_DEVICE", "simulator")
    monkeypatch.setenv("FLYDSL_GPU_ARCH", TARGETS.get(page, "gfx942"))
    if all(block.startswith(">>>") for block in blocks(page)):
        failed, tried = doctest.testfile(str(PAGES[page]), module_relative=False)
        assert tried and not failed
    else:
        run(page)


def test_the_tutorial_prints_what_it_quotes(target, run, capsys):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        scope = run("tutorial")
    untuned = any("was not tuned" in str(warning.message) for warning in heard)
    assert untuned == on_simulator(target) == (scope["tuned"].tuning is None)
    printed = capsys.readouterr().out
    quoted = [line.strip() for block in blocks("tutorial", "text") for line in block.splitlines()]
    assert all(line in printed for line in [*quoted, "blocks of 4,096 threads", "def schedule(s):"] if line != "...")


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    def links(page):
        found = re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", prose(PAGES[page]))
        return [((PAGES[page].parent / file).resolve() if file else PAGES[page], anchor) for file, anchor in found]

    def prose(path):
        return re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)

    def anchors(path):
        headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    every = [(page, path, anchor) for page in PAGES for path, anchor in links(page)]
    assert [link for link in every if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []
    assert set(PAGES.values()) - {path for path, _ in links("README")} == {PAGES["README"]}
