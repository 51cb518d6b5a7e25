"""Assemble and render the page. Jinja escapes all text and charts are images, so recorded text is never markup."""

import hashlib
import os
import warnings
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from ctwm_gym.audit import describe_audit
from ctwm_gym.errors import InputError
from ctwm_gym.experiments.comparison import Block, RunComparison, compare, get_default_baseline, list_baseline_names
from ctwm_gym.experiments.exports import TableFile, export_block, export_table, make_file_stem
from ctwm_gym.experiments.registry import get_memory_description
from ctwm_gym.experiments.renderers import render_html
from ctwm_gym.experiments.report import charts
from ctwm_gym.experiments.report.audits import audit_cell, find_auditable_cells
from ctwm_gym.experiments.report.cases import interleave, rank_cases
from ctwm_gym.experiments.report.redaction import Redactor
from ctwm_gym.experiments.report.steps import truncate_middle
from ctwm_gym.experiments.report.summary import build_overview_table, summarize_block
from ctwm_gym.experiments.report.viewer import build_viewer
from ctwm_gym.experiments.results import Run, load_run
from ctwm_gym.experiments.studies import Findings, is_study_folder, load_findings
from ctwm_gym.experiments.tables import (
    ResultTable,
    format_block_title,
    format_block_warnings,
    format_count,
    format_footnotes,
    make_table,
)
from ctwm_gym.io.files import write_file
from ctwm_gym.memory import POLICIES

MAX_CHARTED_BLOCKS = 6
"""Per section of charts."""
MAX_OVERVIEW_PANELS = 18
MAX_AUDITS = 6


@dataclass(frozen=True)
class _ComparedRun:
    prefix: str
    """Distinguishes the runs of a study or the bench."""
    run: Run
    comparison: RunComparison

    def format_name(self, block: Block) -> str:
        return f"{self.prefix}{block.env}, agent {block.agent}"

    def list_components(self) -> Iterator[tuple[str, str]]:
        """Yield each environment, memory and agent with its options. Data paths are reduced to their file name."""
        data_options = {suite.data_option for suite in self.run.plan.suites.values()}
        for kind in ("env", "memory", "agent"):
            components = {getattr(cell, kind).label: getattr(cell, kind) for cell in self.run.plan.cells}
            for label, component in components.items():
                options = (
                    f"{key}={Path(value).name if key in data_options and value else value}"
                    for key, value in component.options.items()
                )
                yield f"{kind} {label}", ", ".join([component.name, *options])

    def list_hashes(self) -> list[tuple[str, str]]:
        """Return (file name, SHA-256) pairs. Ambiguous names keep two parent directories."""
        hashes = self.run.manifest.hashes
        depth = 1 if len({Path(file).name for file in hashes}) == len(hashes) else 3
        return [("/".join(Path(file).parts[-depth:]), digest) for file, digest in hashes.items()]


@dataclass(frozen=True)
class _ChartSection:
    groups: list[tuple[str, list[charts.Chart]]]
    omitted_count: int = 0


def write_report(
    folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, *, baseline: str | None = None
) -> Path:
    """Write the report of a run or a study as one self-contained HTML file.

    Args:
        folder: The output directory of a run, a study or the bench, finished or not.
        out: The file to write. By default, `report.html` in `folder`.
        baseline: The label of the memory that the others are compared with. By default "graph", or else the first.

    Returns:
        The path of the file.
    """
    directory = Path(folder).expanduser()
    path = directory / "report.html" if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"out must be a file name that ends in .html, got {path}")
    write_file(path, _render_page(_build_context(directory, baseline)).encode(errors="backslashreplace"))
    return path


def _build_context(directory: Path, baseline: str | None) -> dict[str, Any]:
    """Return the template variables for a run directory, or a directory of runs from a study or the bench."""
    is_study = is_study_folder(directory)
    findings = load_findings(directory) if is_study and (directory / "findings.json").exists() else None
    names = [""]
    if findings:
        names = findings.runs
    elif not (directory / "run.json").exists():
        names = sorted(file.parent.name for file in directory.glob("*/run.json")) or names
    runs = _compare_runs({name: load_run(directory / name) for name in names}, baseline)
    blocks = [(entry, block) for entry in runs for block in entry.comparison.blocks]
    viewer = build_viewer([(entry.format_name(block), rank_cases(entry.run, block)) for entry, block in blocks])
    for _, block in blocks:
        _redact_block(block, viewer.redactor)
    cells_by_policy = defaultdict(list)
    for entry in runs:
        for cell in find_auditable_cells(entry.run):
            cells_by_policy[cell.memory.name].append((entry.run, cell, entry.prefix))
    auditable = interleave(cells_by_policy.values())
    if findings and (curves := list(charts.plot_study_curves(findings.tables))):
        tau_section = _ChartSection([(findings.title, curves)])
    else:
        tau_section = _plot_section(blocks, charts.plot_tau_sweep)
    return {
        "directory_name": directory.resolve().name,
        "is_study": is_study,
        "findings": findings,
        "study_tables": list(_export_findings(findings)) if findings else [],
        "runs": runs,
        # A study's access-count runs have no columns.
        "blocks": [(entry, block) for entry, block in blocks if block.columns or any(format_block_warnings(block))],
        "memories": _describe_memories(runs),
        "chart_sections": {
            "scores": _plot_section(blocks, charts.plot_scores),
            "learning": _plot_section(blocks, charts.plot_learning_curves),
            "ranks": _plot_section(blocks, charts.plot_errors_by_rank),
            "tau": tau_section,
        },
        "audits": [audit_cell(*arguments) for arguments in auditable[:MAX_AUDITS]],
        "omitted_audit_count": len(auditable[MAX_AUDITS:]),
        "viewer": viewer,
        "overview": None if is_study else _build_overview(blocks),
    }


def _compare_runs(runs: dict[str, Run], baseline: str | None) -> list[_ComparedRun]:
    """A run that lacks `baseline` uses its default one."""
    labels = {name: list_baseline_names(run.plan.cells) for name, run in runs.items()}
    get_default_baseline([label for run_labels in labels.values() for label in run_labels], baseline)
    return [
        _ComparedRun(
            f"{name}: " if len(runs) > 1 else "", run, compare(run, baseline if baseline in labels[name] else None)
        )
        for name, run in runs.items()
    ]


def _redact_block(block: Block, redactor: Redactor) -> None:
    """Redact the recorded text that reaches tables, downloads and warnings: group names and error messages."""
    for row in block.rows:
        row.groups = {redactor.redact_text(group): means for group, means in row.groups.items()}
        row.failed, row.failed_decisions = (
            Counter(map(redactor.redact_text, Counter(counts).elements()))
            for counts in (row.failed, row.failed_decisions)
        )


def _build_overview(blocks: Sequence[tuple[_ComparedRun, Block]]) -> dict[str, Any] | None:
    """Return the table and the figure of each suite's first score, or None if there are fewer than two suites."""
    suites = []
    for entry, block in blocks:
        siblings = entry.comparison.blocks
        title = entry.prefix.removesuffix(": ") if len(siblings) == 1 else entry.prefix + block.env
        if sum(other.env == block.env for other in siblings) > 1:
            title = entry.format_name(block)
        if metric := next((metric for metric in block.scores if metric.tested), None):
            suites.append((title, entry.run, block, metric))
    if len(suites) < 2:
        return None
    table = build_overview_table(suites)
    return {
        "table": table,
        "files": export_table(table, "All suites", "0"),
        "charts": [("score against tokens by suite", charts.plot_overview(suites[:MAX_OVERVIEW_PANELS]))],
        "omitted_count": len(suites[MAX_OVERVIEW_PANELS:]),
    }


def _plot_section(
    blocks: Sequence[tuple[_ComparedRun, Block]], plot: Callable[[Run, Block], Iterator[charts.Chart]]
) -> _ChartSection:
    groups: list[tuple[str, list[charts.Chart]]] = []
    for index, (entry, block) in enumerate(blocks):
        if len(groups) == MAX_CHARTED_BLOCKS:
            return _ChartSection(groups, len(blocks) - index)
        if figures := list(plot(entry.run, block)):
            groups.append((entry.prefix + format_block_title(block), figures))
    return _ChartSection(groups)


def _describe_memories(runs: Sequence[_ComparedRun]) -> dict[str, list[str]]:
    """Group memory labels by description. Only built-in memories are looked up, so no user code is imported."""
    labels = defaultdict(list)
    for entry in runs:
        for cell in entry.run.plan.cells:
            memory = cell.memory
            description = entry.run.plan.memory_notes.get(memory.name)
            if description is None and memory.name in POLICIES:
                description = get_memory_description(memory)
            labels[description or f"The policy {memory.name} has no description."].append(cell.swept or memory.label)
    return {description: list(dict.fromkeys(names)) for description, names in labels.items()}


def _export_findings(findings: Findings) -> Iterator[tuple[ResultTable, list[TableFile]]]:
    """Yield the claims table and then the study's own tables, each with its files."""
    claims = ([claim.claim, claim.paper, claim.ours, claim.rule, claim.verdict.value] for claim in findings.claims)
    tables = [make_table("claims", ["claim", "paper", "ours", "rule", "verdict"], claims)]
    tables += [make_table(table.title, table.header, table.rows) for table in findings.tables]
    for number, table in enumerate(tables):
        yield table, export_table(table, findings.title, f"{findings.study} {number}")


def _render_page(context: dict[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"truncate_middle": truncate_middle}
    environment.globals |= {
        "describe_audit": describe_audit,
        "encode_data_url": _encode_data_url,
        "encode_figure": _encode_figure,
        "export_block": export_block,
        "format_block_title": format_block_title,
        "format_block_warnings": format_block_warnings,
        "format_count": format_count,
        "format_footnotes": format_footnotes,
        "make_file_stem": make_file_stem,
        "render_html": render_html,
        "summarize_block": summarize_block,
    }
    script = (files(__package__) / "templates" / "page.js").read_text(encoding="utf-8")
    script_hash = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = environment.get_template("page.html")
    return template.render(context, version=version("ctwm-gym"), script=script, script_hash=script_hash)


def _encode_figure(figure: Figure) -> str:
    """Encode `figure` as a deterministic SVG data URL."""
    buffer = BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ctwm-gym"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders text with its own fonts.
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _encode_data_url(buffer.getvalue(), "image/svg+xml")


def _encode_data_url(content: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
