"""Table export as CSV, Markdown and LaTeX."""

import csv
import html
import io
import re
import shutil
import subprocess

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from ctwm_gym.experiments import Estimate, compare, load_run
from ctwm_gym.experiments.exports import export_table
from ctwm_gym.experiments.renderers import render_latex
from ctwm_gym.experiments.tables import ResultTable, TableCell, make_table
from tests.experiments.helpers import invoke_cli

LABELS = [
    "=1+1",
    "@SUM(A1)",
    "[x](y) *a* _b_ `c` ~~d~~ <b>e</b> &amp; | \\|",
    "*50% of $x^2$ & {a_b} #1 ~ \\input{x} a--b",
    'two\nlines, "quoted"',
]


def export_sample_table():
    cells = [[TableCell(name), TableCell("-0.50±0.25", Estimate(-0.5, -0.75, -0.25, 3))] for name in LABELS]
    table = ResultTable(LABELS[3], [LABELS[0], LABELS[2]], cells)
    return {file.format: file for file in export_table(table, LABELS[2], "../1")}


def test_csv_has_unrounded_numbers_and_no_formula():
    header, *rows = csv.reader(io.StringIO(export_sample_table()["CSV"].content.decode("utf-8-sig")))
    assert header == ["'=1+1", *(LABELS[2] + suffix for suffix in ("", " low", " high", " n"))]
    assert [row[0] for row in rows] == ["'=1+1", "'@SUM(A1)", *LABELS[2:]]
    assert rows[0][1:] == ["-0.5", "-0.75", "-0.25", "3"]


def test_markdown_round_trips_cell_text():
    page = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(export_sample_table()["Markdown"].content.decode())
    )
    cells = re.findall(r"<td[^>]*>(.*?)</td>", page)
    assert [html.unescape(cell) for cell in cells[::2]] == [name.replace("\n", " ") for name in LABELS]
    assert set(re.findall(r"<(\w+)", page)) == {"p", "table", "thead", "tbody", "tr", "th", "td"}


def test_latex_escapes_its_syntax():
    table = make_table("t", ["a", "b"], [[label, Estimate(-0.5, -0.75, -0.25, 3)] for label in LABELS[3].split(" #")])
    lines = render_latex(table, "t").splitlines()
    assert r"{*}50\% of \$x\textasciicircum{}2\$ \& \{a\_b\} & $-$0.50$\pm$0.25 \\" in lines
    assert r"1 \textasciitilde{} \textbackslash{}input\{x\} a-{}-b & $-$0.50$\pm$0.25 \\" in lines


def make_oversized_tables():
    """Return tables that are too wide, too tall, or both, with one "marker" per row."""
    difference = TableCell("-0.123 (-0.456, +0.789)*", -0.123, "better")
    labels = [*LABELS, "W" * 90, "ctwm," + "option=value," * 12, "τ ≥ 2, 语, naïve, þ"]
    claim = "Under the published mechanism, the concentration of accesses rises monotonically with tau"
    return [
        make_table("wide", ["memory", *labels, "last"], [[label, *[difference] * 8, "marker"] for label in labels]),
        make_table("tall", ["memory", "score", "last"], [[f"ctwm@{index}", 0.5, "marker"] for index in range(130)]),
        make_table("claims", ["claim", "paper", "ours", "rule", "verdict"], [[*[claim] * 4, "marker"]] * 12),
        make_table("empty", ["memory", "score"], []),
    ]


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex on PATH")
@pytest.mark.parametrize("table", make_oversized_tables(), ids=lambda table: table.name)
def test_latex_compiles_without_packages_and_fits_an_article_page(tmp_path, table):
    source = render_latex(table, LABELS[3])
    assert source.count("marker") == len(table.cells)
    document = rf"\documentclass{{article}}\begin{{document}}{source}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert not re.findall(rb"Overfull.*|Float too large.*", (tmp_path / "paper.log").read_bytes())


def test_latex_keeps_a_verdict_in_the_row_of_its_claim():
    source = render_latex(make_oversized_tables()[2], "claims")
    assert all("Under" in line for line in source.splitlines() if "marker" in line)


def test_file_names_are_sanitized():
    assert all(re.fullmatch(r"1[a-z0-9-]+\.(csv|md|tex)", file.name) for file in export_sample_table().values())


def test_compare_writes_tables_and_episode_csv(tmp_path):
    grid = ["--memory", "ctwm,graph", "--seeds", 3, "--steps", 40, "--workers", 1, "--out", tmp_path / "run"]
    assert invoke_cli("compare", *grid, "--tables", tmp_path / "tables", "--csv", tmp_path / "episodes.csv") is None
    assert len(pd.read_csv(tmp_path / "episodes.csv")) == 6
    assert {file.name for file in (tmp_path / "tables").iterdir()} == {
        f"{stem}.{suffix}"
        for stem in ("1-1-graph-world-means", "1-2-graph-world-difference-from-graph")
        for suffix in ("csv", "md", "tex")
    }
    difference = compare(load_run(tmp_path / "run")).blocks[0].rows[0].differences["tail_error"]
    row = pd.read_csv(tmp_path / "tables" / "1-2-graph-world-difference-from-graph.csv", index_col=0).loc["ctwm"]
    columns = ["tail error", "tail error low", "tail error high", "tail error adjusted p"]
    assert list(row[columns]) == pytest.approx(
        [difference.mean, difference.low, difference.high, difference.p_adjusted]
    )


@pytest.mark.parametrize(("name", "message"), [("tables.md", "must be a directory"), ("existing", "is a file")])
def test_invalid_table_directory_is_rejected_before_the_run(tmp_path, name, message):
    (tmp_path / "existing").write_text("content")
    assert message in invoke_cli("compare", "--tables", tmp_path / name, "--out", tmp_path / "run")
    assert [file.name for file in tmp_path.iterdir()] == ["existing"]
