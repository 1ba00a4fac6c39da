"""The documentation's code runs, and its links lead somewhere."""

import os
import re
import subprocess
import sys
import textwrap
from urllib.parse import unquote

import pytest

from tests.conftest import MISSING
from tests.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^[ >]*(```+|~~~+)([^\n]*)\n(.*?)^[ >]*\1 *$", re.MULTILINE | re.DOTALL)
KNOWN_TAGS = ("python", "sh", "text", "{include} ../README.md", "{include} ../CHANGELOG.md", "{toctree}")
CI_LINES = (ROOT / ".ci" / "run").read_text().splitlines()
# Pages whose every ```text block is printed by their code.
TRANSCRIPTS = {"errors.md"}


def blocks(page, language):
    return [textwrap.dedent(body) for _, tag, body in FENCE.findall(page.read_text()) if tag == language]


def untested_blocks(page):
    """Return the tags of blocks that no test would run. A `text` block is for output and diagrams."""
    return [tag for _, tag, _ in FENCE.findall(page.read_text()) if tag not in KNOWN_TAGS]


def shell_lines(page):
    """Return the page's `./in-venv` commands, without their comments, and its other `sh` lines."""
    lines = "".join(blocks(page, "sh")).splitlines()
    set_up = [line for line in lines if line.startswith("./in-venv ")]
    return [line.partition(" #")[0].rstrip() for line in set_up], [x for x in lines if x not in set_up]


def run_shell(folder, lines):
    """Run `lines` as one script, beside `scripts/`, with this environment's commands on the path."""
    (folder / "scripts").symlink_to(ROOT / "scripts")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = ["bash", "-euo", "pipefail", "-c", "\n".join(lines)]
    subprocess.run(command, cwd=folder, env={**os.environ, "PATH": path}, timeout=150, check=True)


def pages(condition=bool):
    return pytest.mark.parametrize("page", list(filter(condition, PAGES)), ids=lambda page: page.name)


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


def missing_for(block):
    """Return the packages that a block uses, and that do not install beside this set of versions."""
    return [name for name in set(MISSING) if re.search(rf"(?:import |from |\.as_){name}\b", block)]


def without_pids(text):
    return re.sub(r"pid \d+", "pid", text)


@pages(lambda page: blocks(page, "python"))
def test_the_code_of_a_page_runs(page, run_forked, tmp_path):
    needs = [(block, missing_for(block)) for block in blocks(page, "python")]
    out, _ = run_forked(tmp_path, "\n".join(block for block, missing in needs if not missing))
    for shown in blocks(page, "text") if page.name in TRANSCRIPTS else ():
        assert without_pids(shown) in without_pids(out)
    if left_out := [name for _, missing in needs for name in missing]:
        pytest.skip(f"{page.name} ran without its blocks that need {', '.join(left_out)}")


@pages(lambda page: shell_lines(page)[1])
def test_the_commands_of_a_page_run(page, tmp_path):
    run_shell(tmp_path, shell_lines(page)[1])


def test_ci_runs_precisely_the_commands_that_set_up_an_environment():
    # A test cannot run these: they install, and one of them runs the tests.
    documented = {command for page in PAGES for command in shell_lines(page)[0]}
    assert documented == {line.removesuffix(" &") for line in CI_LINES if line.startswith("./in-venv ")}
    assert len(shell_lines(ROOT / "README.md")[0]) == 2


@pages()
def test_a_page_has_no_block_that_goes_untested(page):
    assert untested_blocks(page) == []
    commands = r"^(?:\$|\./in-venv|envpool-run|import|pip|pytest|python|ray) .*"
    assert re.findall(commands, "".join(blocks(page, "text")), re.MULTILINE) == []


@pages()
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


def test_a_block_of_another_kind_is_found(tmp_path):
    page = tmp_path / "page.md"
    fences = [
        "```bash\nls\n```",
        "```\nls\n```",
        "~~~py\n1\n~~~",
        "  ```sh title\n  ls\n  ```",
        "```text\n```",
    ]
    page.write_text("\n".join(fences))
    assert untested_blocks(page) == ["bash", "", "py", "sh title"]


@pytest.mark.parametrize("line", ["envpool-run --no-such-flag", "false | cat"])
def test_a_command_that_fails_fails_its_page(line, tmp_path):
    with pytest.raises(subprocess.CalledProcessError):
        run_shell(tmp_path, [line, "true"])


def test_code_that_fails_fails_its_page(run_forked, tmp_path):
    with pytest.raises(AssertionError, match="NameError: name 'tensordict'"):
        run_forked(tmp_path, "tensordict")
