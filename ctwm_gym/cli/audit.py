"""`ctwm-gym audit`."""

from pathlib import Path
from typing import Annotated

import typer

from ctwm_gym.cli._printing import print_json
from ctwm_gym.errors import InputError
from ctwm_gym.io.files import check_writable, write_atomically

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def audit(
    path: Annotated[
        Path, typer.Argument(help="A run directory, or a file: one count per line, CSV, JSON or a JSON Lines log.")
    ],
    unit: Annotated[
        str | None,
        typer.Option(help="For a run: states, transitions, reads (default) or writes. For a file: any name."),
    ] = None,
    column: Annotated[str | None, typer.Option(help="A file's column or field, by name or number.")] = None,
    cell: Annotated[str | None, typer.Option(help="Audit only this cell of a run, in full.")] = None,
    resamples: Annotated[int, typer.Option(min=1, help="Bootstrap resamples for each model.")] = 1000,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the bootstrap.")] = 0,
    plot: Annotated[Path | None, typer.Option(help="Save the plots to this .png, .svg or .pdf file.")] = None,
    cross_check: Annotated[bool, typer.Option("--cross-check", help="Print powerlaw's fit too.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure how concentrated access counts are, and test the shape of their tail."""
    from ctwm_gym import audit as tail_audit

    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"--plot must end in one of {', '.join(_PLOT_SUFFIXES)}, got {plot}.")
    if plot:
        check_writable(plot)
    path = path.expanduser()
    is_run = path.is_dir()
    if (column if is_run else cell) is not None:
        raise InputError(f"--column requires a file and --cell requires a run directory, got path {path}.")
    unit = unit or ("reads" if is_run else "items")
    if is_run:
        from ctwm_gym.experiments.run_audit import audit_run

        audits = audit_run(path, unit, cell, resamples=resamples, seed=seed)
    elif isinstance(accesses := tail_audit.read_accesses(path, column=column), list):
        audits = {path.name: tail_audit.audit_trace(accesses, resamples=resamples, seed=seed, unit=unit)}
    else:
        audits = {path.name: tail_audit.audit_tail(accesses, resamples=resamples, seed=seed, unit=unit)}
    if plot and len(audits) != 1:
        raise InputError(f"--plot draws one cell. Choose it with --cell, from: {', '.join(audits)}.")
    checks = {
        label: tail_audit.cross_check([count for count, items in result.histogram for _ in range(items)], unit=unit)
        for label, result in audits.items()
        if cross_check
    }

    if as_json:
        records = {label: result.to_dict() for label, result in audits.items()}
        for label, check in checks.items():
            records[label]["cross_check"] = check.to_dict() if check else None
        print_json(records if is_run else records[path.name])
    else:
        print(tail_audit.describe_audit(*audits.values()) if len(audits) == 1 else tail_audit.describe_audits(audits))
        for label, check in checks.items():
            print(f"\n{label}\n{tail_audit.describe_cross_check(audits[label], check)}")
    if plot:
        (result,) = audits.values()
        with write_atomically(plot) as temporary_path:
            tail_audit.plot_audit(result).savefig(temporary_path, format=plot.suffix[1:].lower(), dpi=130)
