"""`ctwm-gym data`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ctwm_gym.errors import InputError


class DataSet(StrEnum):
    LONGMEMEVAL = "longmemeval"
    LOCOMO = "locomo"
    ALFWORLD = "alfworld"
    LOGS = "logs"


def data(
    name: Annotated[DataSet, typer.Argument(case_sensitive=False, help="Which data set.")],
    size: Annotated[str | None, typer.Option(help="For LongMemEval: s (default), m or oracle.")] = None,
    directory: Annotated[
        Path | None,
        typer.Option("--folder", help="The output directory. By default, the environment's data directory."),
    ] = None,
    mirror: Annotated[
        str | None, typer.Option(help="An address to use instead of the Hugging Face Hub or GitHub.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the files that are already there.")] = False,
) -> None:
    """Download LongMemEval, LoCoMo, ALFWorld or public agents' logs, and print their path."""
    from ctwm_gym.envs.alfworld import default_data_dir
    from ctwm_gym.envs.download import download_alfworld, download_locomo, download_longmemeval
    from ctwm_gym.envs.logs.public import download_logs

    directory = directory and directory.expanduser()
    if name is DataSet.LONGMEMEVAL:
        print(download_longmemeval(size or "s", directory, mirror=mirror, force=force))
    elif size:
        raise InputError(f"--size applies only to longmemeval, got the data set {name}. Omit it.")
    elif name is DataSet.LOCOMO:
        print(download_locomo(directory, mirror=mirror, force=force))
        typer.echo("LoCoMo is by Maharana et al. (2024), under CC BY-NC 4.0: for non-commercial use only.", err=True)
    elif name is DataSet.LOGS:
        print(download_logs(directory, mirror=mirror, force=force))
        typer.echo(
            "The logs are from tau-bench (Yao et al., 2024) and tau2-bench (Barres et al., 2025), under the MIT "
            "licence. Score one with --env logs,dataset=airline or dataset=retail.",
            err=True,
        )
    else:
        print(download_alfworld(directory or default_data_dir(), mirror=mirror, force=force))
