"""Export tables as CSV, Markdown and LaTeX files, for the report and for `compare --tables`."""

import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from ctwm_gym.errors import InputError
from ctwm_gym.experiments.comparison import Block, RunComparison
from ctwm_gym.experiments.renderers import render_csv, render_latex, render_markdown
from ctwm_gym.experiments.tables import ResultTable, build_block_tables, format_block_title
from ctwm_gym.io.files import check_writable, write_file

_MAX_STEM_LENGTH = 80


class TableFile(Struct, frozen=True):
    """A table rendered in one file format."""

    format: str
    name: str
    content: bytes


def export_table(table: ResultTable, title: str, name_prefix: str) -> list[TableFile]:
    """Render `table` in each file format. The caption starts with `title`, and file names with `name_prefix`."""
    caption = f"{title}. {table.name[:1].upper()}{table.name[1:]}. {table.note}"
    stem = make_file_stem(f"{name_prefix} {table.name}")
    return [
        # Excel decodes a file as UTF-8 only after a byte order mark.
        TableFile("CSV", f"{stem}.csv", render_csv(table).encode("utf-8-sig", "backslashreplace")),
        TableFile("Markdown", f"{stem}.md", render_markdown(table, caption).encode()),
        TableFile("LaTeX", f"{stem}.tex", render_latex(table, caption).encode()),
    ]


def export_block(comparison: RunComparison, block: Block) -> Iterator[tuple[ResultTable, list[TableFile]]]:
    """Yield each table of `block` with its files. A numeric prefix makes the file names unique."""
    title = format_block_title(block) + (" (the run is unfinished)" if comparison.pending else "")
    block_number = comparison.blocks.index(block) + 1
    for number, table in enumerate(build_block_tables(block), 1):
        yield table, export_table(table, title, f"{block_number} {number} {block.env}")


def check_table_directory(directory: Path) -> None:
    """Raise before a run if `write_tables` could not write to `directory` after it."""
    if directory.suffix.lower() in (".csv", ".md", ".tex") and not directory.is_dir():
        raise InputError(f"--tables must be a directory, since every format is written, got the file name {directory}")
    check_writable(directory / "table.csv")


def write_tables(comparison: RunComparison, directory: Path) -> None:
    """Write every table of `comparison` in every file format."""
    for block in comparison.blocks:
        for _, files in export_block(comparison, block):
            for file in files:
                write_file(directory / file.name, file.content)


def make_file_stem(text: str) -> str:
    """Convert `text` to a file name stem that is valid on every file system."""
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:_MAX_STEM_LENGTH]
