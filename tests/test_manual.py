"""The code in the README, the docs, the docstrings and the examples runs."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from ctwm_gym.wrappers import policies

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The training examples are slow, so they have brief tests of their own. The chat examples need a model server.
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if not path.name.startswith(("train_", "chat_"))]
EXPECTED_OUTPUT = {
    "auto_tau": r"step \d+: tau \d\.\d\d, [1-9]\d* estimated tokens",
    "beam": r"BEAM",
    "own_policy": r"LatestOutcome passes check_memory\.",
    "own_retriever": r" 1 core score \d+ share 0\.\d\d tokens [1-9]",
    "wrap_your_env": r"tail error [01]\.\d\d, head error [01]\.\d\d",
}
BLOCK = re.compile(r"(?:<!-- (not run|output) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)


def find_blocks(page, language):
    matches = BLOCK.findall(page.read_text(encoding="utf-8"))
    return [(code, mark) for mark, block_language, code in matches if block_language == language or mark == "output"]


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if find_blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks(page, capsys):
    """A block that is marked as output is what the code before it printed."""
    namespace = {"__name__": "__main__"}
    for code, mark in find_blocks(page, "python"):
        printed = capsys.readouterr().out
        if mark == "output":
            assert printed == code
            continue
        compiled = compile(code, page.name, "exec")
        if mark != "not run":
            exec(compiled, namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_examples(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert re.search(EXPECTED_OUTPUT[example.stem], capsys.readouterr().out)


def test_the_example_policy_runs_from_the_command_line_as_its_docstring_says():
    command = (ROOT / "examples" / "own_policy.py").read_text().split("ctwm-gym ")[1].split('"""')[0]
    program = [str(Path(sys.executable).with_name("ctwm-gym")), *shlex.split(command), "--steps", "50", "--seeds", "2"]
    process = subprocess.run(program, cwd=ROOT / "examples", capture_output=True, text=True, check=True)
    assert "LatestOutcome" in process.stdout


def test_docstrings():
    assert doctest.testmod(policies) == (0, 5)
