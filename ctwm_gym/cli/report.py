"""`ctwm-gym report`."""

from pathlib import Path
from typing import Annotated

import typer

from ctwm_gym.cli._options import Baseline
from ctwm_gym.cli._printing import print_text


def report(
    directory: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The output directory of compare, study or bench, finished or not.")
    ],
    out: Annotated[Path | None, typer.Option(help="The .html file to write. By default, FOLDER/report.html.")] = None,
    baseline: Baseline = None,
) -> None:
    """Write one offline HTML file: tables, charts, the tail audit, and what the agent saw at each step."""
    from ctwm_gym.experiments.report import write_report

    path = write_report(directory, out, baseline=baseline)
    print_text(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")
