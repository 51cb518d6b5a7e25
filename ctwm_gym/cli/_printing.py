"""Terminal output shared by all commands. Results go to stdout, and progress to stderr."""

import json
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctwm_gym.io.progress import READ_PROGRESS

if TYPE_CHECKING:
    from ctwm_gym.experiments import Progress, RunComparison
    from ctwm_gym.experiments.tables import ResultTable

_DEFAULT_WIDTH = 100
_ESTIMATE_WIDTH = 9
"""Approximately the width of a mean with its interval."""


def print_json(value: Any) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value)))


def print_text(text: str) -> None:
    """Print a paragraph, wrapped to the terminal width."""
    print(_wrap_text(text, _get_terminal_width()))


def _wrap_text(text: str, width: int) -> str:
    """Escape `text` for the terminal, and wrap it at spaces to `width`."""
    return textwrap.fill(_escape_for_terminal(text), width, break_long_words=False, break_on_hyphens=False)


def print_table(table: ResultTable, header_width: int = 14) -> None:
    """Print `table` with its column headers wrapped to `header_width`. No other cell is wrapped or truncated."""
    from ctwm_gym.experiments.renderers import render_text
    from ctwm_gym.experiments.tables import make_table

    header = [_wrap_text(text, header_width) for text in table.header]
    header[0] = _escape_for_terminal(table.header[0]).replace(", ", ",\n")
    escaped = make_table(table.name, header, (map(_escape_for_terminal, row) for row in table.rows))
    print(render_text(escaped, _get_terminal_width()), end="")


def print_comparison(comparison: RunComparison) -> None:
    from ctwm_gym.experiments import tables

    for block in comparison.blocks:
        print_text(tables.format_block_title(block))
        print()
        for table in tables.build_block_tables(block):
            print_table(table, _ESTIMATE_WIDTH)
        if notes := [*tables.format_block_warnings(block), *block.conclusions]:
            for note in notes:
                print_text(note)
            print()
    for note in tables.format_footnotes(comparison):
        print_text(note)


@contextmanager
def show_progress(output_directory: Path | None = None) -> Iterator[Callable[[Progress], None]]:
    """Yield a callback for `Execution(progress=)` that draws a transient bar if stderr is a terminal.

    On KeyboardInterrupt, print how to resume the run in `output_directory`.
    """
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}"),
        bars.TimeElapsedColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("episodes", total=None)

        def update_bar(progress: Progress) -> None:
            calls = f", {progress.spent.calls:,} calls" if progress.spent.calls else ""
            if progress.stopping:
                calls += "; waiting for those in flight (Ctrl-C drops them)"
            bar.update(task, completed=progress.done, total=progress.total, description=f"episodes{calls}")

        def update_read_bar(byte_count: int, file_size: int) -> None:
            bar.update(task, completed=byte_count // 10**6, total=file_size // 10**6 + 1, description="MB parsed")

        try:
            with READ_PROGRESS.set(update_read_bar):
                yield update_bar
        except KeyboardInterrupt:
            bar.stop()
            remedy = f" Run the same command to resume {output_directory}." if output_directory else ""
            print(f"Interrupted.{remedy}", file=sys.stderr)
            raise


def _escape_for_terminal(text: str) -> str:
    """Escape control characters, and characters that stdout cannot encode."""
    from ctwm_gym.experiments.renderers import escape_control_characters

    encoding = sys.stdout.encoding or "utf-8"
    return escape_control_characters(text).encode(encoding, errors="backslashreplace").decode(encoding)


def _get_terminal_width() -> int:
    return shutil.get_terminal_size((_DEFAULT_WIDTH, 0)).columns
