"""The `ctwm-gym` command. Each module here parses arguments and prints; the work is done elsewhere."""

import io
import sys

import typer

from ctwm_gym.cli.audit import audit
from ctwm_gym.cli.bench import bench
from ctwm_gym.cli.compare import compare
from ctwm_gym.cli.data import data
from ctwm_gym.cli.judge import judge
from ctwm_gym.cli.longmemeval import longmemeval
from ctwm_gym.cli.replay import replay
from ctwm_gym.cli.report import report
from ctwm_gym.cli.study import study
from ctwm_gym.errors import CTWMError
from ctwm_gym.io.files import describe_os_error

app = typer.Typer(
    help="Compare the memory policies of language agents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (compare, bench, study, replay, judge, report, audit, data):
    app.command()(command)
app.add_typer(longmemeval)


def main() -> None:
    """Run a command. A user error prints one message and exits with status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows may have a narrow encoding.
    try:
        app()
    except CTWMError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {describe_os_error(error)}")
