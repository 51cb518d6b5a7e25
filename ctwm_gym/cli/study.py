"""`ctwm-gym study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ctwm_gym.cli import _options as options
from ctwm_gym.cli._printing import print_json, print_table, print_text
from ctwm_gym.cli._spending import print_forecasts, print_spending

if TYPE_CHECKING:
    from ctwm_gym.experiments.studies import Findings


def study(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="random-walk, retriever-ladder, topology, memory-comparison, ablation, tau-sweep, alfworld, "
            "longmemeval or model-traces.",
        ),
    ],
    quick: Annotated[bool, typer.Option("--quick", help="A small size, instead of the paper's.")] = False,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    seeds: Annotated[str | None, typer.Option(help="A count (3), a list (3,7) or a range (10-19).")] = None,
    steps: Annotated[int | None, typer.Option(help="An episode's step limit, instead of the paper's.")] = None,
    episodes: options.Episodes = None,
    data: Annotated[Path | None, typer.Option(help="The data of the study's environment.")] = None,
    tokenizer: options.Tokenizer = None,
    judge: Annotated[str | None, typer.Option(help="Grades LongMemEval, on the same server. Else --model.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Store the runs and findings here. The same command resumes.")
    ] = None,
    as_json: options.Json = False,
    dry_run: options.DryRun = False,
    cap_tokens: options.CapTokens = None,
    cap_cost: options.CapCost = None,
    price: options.Price = None,
    cache: options.Cache = True,
    cache_directory: options.CacheDirectory = None,
    workers: options.Workers = None,
    concurrency: options.Concurrency = 8,
    scheduler: options.Scheduler = None,
) -> None:
    """Repeat a study of the paper: its figures beside ours, and whether each claim held."""
    from ctwm_gym.experiments import studies

    settings = studies.Settings(
        quick=quick,
        model=model,
        base_url=base_url,
        steps=steps,
        seeds=seeds,
        episodes=episodes,
        data=data,
        tokenizer=tokenizer,
        judge=judge,
    )
    cap = options.make_cap(cap_tokens, cap_cost, price)
    if dry_run:
        print_forecasts(studies.forecast_study(name, settings, out, cap.price), as_json)
        if model and name.lower() == "longmemeval" and not as_json:
            print_text("The judge adds one short call for each episode.")
        return
    with options.open_execution(
        out, cache, cache_directory, workers=workers, concurrency=concurrency, scheduler=scheduler, cap=cap
    ) as execution:
        findings = studies.run_study(name, settings, out, execution)
    if as_json:
        print_json(findings)
        return
    _print_findings(findings)
    if model:
        print_spending(findings.spent, cap)
    if out:
        print_text(f"The study is in {out}. See it with: ctwm-gym report {out}")


def _print_findings(findings: Findings) -> None:
    from ctwm_gym.experiments.tables import make_table

    print_text(f"{findings.study}: {findings.title}{'' if findings.paper_size else ' (size changed from the default)'}")
    for line in findings.setup:
        print_text(line)
    print()
    for table in findings.tables:
        print_text(table.title)
        print_table(make_table(table.title, table.header, table.rows))
    for claim in findings.claims:
        print_text(f"{claim.verdict.upper()}: {claim.claim}")
        for line in (f"paper: {claim.paper}", f"ours:  {claim.ours}", f"rule:  {claim.rule}"):
            print_text(f"  {line}")
        print()
    for note in findings.notes:
        print_text(note)
