"""The documentation's code runs, and its links lead somewhere."""

import re
import textwrap
from urllib.parse import unquote

import pytest

from tests.processes import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# Pages whose every ```text block is printed by their code.
TRANSCRIPTS = {"errors.md"}


def blocks(page, language):
    return [textwrap.dedent(body) for tag, body in FENCE.findall(page.read_text()) if tag == language]


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text()))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)[^)]*\)", prose):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


def without_pids(text):
    return re.sub(r"pid \d+", "pid", text)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    out, _ = run_script(tmp_path, "\n".join(blocks(page, "python")))
    for shown in blocks(page, "text") if page.name in TRANSCRIPTS else ():
        assert without_pids(shown) in without_pids(out)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `recv` call, again\n"
        "[a](#the-recv-call-again) [`b`](page.md) [c](https://example.org) `f[0](x)`\n"
        "[d](gone.md) [e](page.md#comment)\n"
        "```python\n# comment\n```\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#comment"]
    assert blocks(page, "python") == ["# comment\n"]
