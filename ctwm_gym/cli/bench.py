"""`ctwm-gym bench`."""

from pathlib import Path
from typing import Annotated

import typer

from ctwm_gym.cli import _options as options
from ctwm_gym.cli._printing import print_json
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.io.files import write_file


def bench(
    memory: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,OPTION=VALUE]", help="The memory to test: module:Class or a built-in. Default: ctwm."
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Use small settings, which need no download.")] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=PATH", help="The path of a data set of `ctwm-gym data`. Repeatable."),
    ] = None,
    logs: Annotated[
        list[Path] | None, typer.Option(help="A log of your own agent, to run as an additional suite. Repeatable.")
    ] = None,
    suite: Annotated[list[str] | None, typer.Option(help="Run only these built-in suites.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Output directory for results.md and the runs. Rerun to resume.")
    ] = None,
    as_json: options.Json = False,
    workers: options.Workers = None,
) -> None:
    """Score a memory against the built-in ones, on every suite whose data is available. It needs no key."""
    from ctwm_gym.experiments.bench import run_bench, to_markdown

    with options.open_execution(out, workers=workers) as execution:
        result = run_bench(
            memory or "ctwm",
            quick=quick,
            data=_parse_data_paths(data or []),
            logs=logs or (),
            suites=",".join(suite) if suite else None,
            out=out,
            execution=execution,
        )
    document = to_markdown(result)
    if as_json:
        print_json(result)
    else:
        print(document, end="", flush=True)
    if not result.suites:
        raise CTWMError("Every suite was skipped, so nothing was measured.")
    if out:
        write_file(out / "results.md", document.encode())
    if failed := [name for name, scores in result.suites.items() if scores.failed_episodes]:
        raise CTWMError(f"Episodes failed in {', '.join(failed)}. The results give the first error of each memory.")


def _parse_data_paths(arguments: list[str]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or name.lower() in paths:
            raise InputError(f"--data must be NAME=PATH, once per data set (locomo=locomo10.json), got {argument!r}")
        paths[name.lower()] = path
    return paths
