"""`ctwm-gym compare`."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctwm_gym import ENVIRONMENTS
from ctwm_gym.cli import _options as options
from ctwm_gym.cli._printing import print_comparison, print_json, print_text, show_progress
from ctwm_gym.cli._spending import print_forecasts, print_spending
from ctwm_gym.errors import CTWMError
from ctwm_gym.io.files import check_writable

if TYPE_CHECKING:
    from ctwm_gym.experiments import Cap, Run


def compare(
    spec_file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A TOML file with the grid. Flags override it.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,OPTION=VALUE]",
            help=f"One of {', '.join(ENVIRONMENTS)}, a Gymnasium id, or module:id. By default, graph-world.",
        ),
    ] = None,
    memory: options.Memory = None,
    agent: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[,OPTION=VALUE]",
            help="random, goal-seeker, searcher, housekeeper, react or module:Class. By default react with --model, "
            "otherwise the environment's scripted agent.",
        ),
    ] = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    seeds: Annotated[
        str | None, typer.Option(help="A count (10), a list (3,7) or a range (10-19). 1 for games and questions.")
    ] = None,
    episodes: options.Episodes = None,
    steps: Annotated[int | None, typer.Option(help="An episode's step limit.")] = None,
    data: options.Data = None,
    budget: Annotated[
        str | None, typer.Option(help="The tokens that every memory may add to a step. A list (16,32,64) is a sweep.")
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Repeat each episode N times without a memory reset.")] = None,
    tokenizer: options.Tokenizer = None,
    cached_price: Annotated[
        float | None,
        typer.Option(help="The price of a cached input token relative to an uncached one. 0.1 by default."),
    ] = None,
    reader: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL[,OPTION=VALUE]",
            help="Also score whether this model restores each step's needs from the memory.",
        ),
    ] = None,
    baseline: options.Baseline = None,
    out: options.Out = None,
    csv: Annotated[Path | None, typer.Option(help="Write a row for each episode to this file.")] = None,
    tables: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="Write each table there as CSV, Markdown and LaTeX.")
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
    """Compare memories on paired seeds, games or questions. With no arguments it needs no key and no download."""
    from ctwm_gym import experiments
    from ctwm_gym.experiments.comparison import get_default_baseline, list_baseline_names
    from ctwm_gym.experiments.exports import check_table_directory, write_tables
    from ctwm_gym.experiments.planner import make_plan

    flags: dict[str, Any] = {"envs": env, "memories": memory, "agents": agent, "model": model, "base_url": base_url}
    flags |= {"seeds": seeds, "episodes": episodes, "steps": steps, "data": data, "budget": budget}
    flags |= {"tokenizer": tokenizer, "trials": trials, "cached_price": cached_price, "reader": reader}
    spec = experiments.Spec.from_toml(spec_file) if spec_file else experiments.Spec()
    spec = dataclasses.replace(spec, **{name: value for name, value in flags.items() if value is not None})
    cap = options.make_cap(cap_tokens, cap_cost, price)
    if baseline is not None:
        with show_progress():
            get_default_baseline(list_baseline_names(make_plan(spec).cells), baseline)
    if csv:
        check_writable(csv)
    if tables:
        check_table_directory(tables)
    if dry_run:
        with show_progress():
            forecasts = experiments.dry_run(spec, out, cap.price)
        print_forecasts(forecasts, as_json)
        return
    stop: CTWMError | None = None
    try:
        with options.open_execution(
            out, cache, cache_directory, workers=workers, concurrency=concurrency, scheduler=scheduler, cap=cap
        ) as execution:
            run = experiments.run_experiment(spec, out, execution)
    except experiments.RunStoppedError as error:
        run, stop = error.run, error
    if run.episodes:
        comparison = experiments.compare(run, baseline)
        if as_json:
            print_json(comparison)
        else:
            print_comparison(comparison)
            _print_footer(run, cap)
        sys.stdout.flush()
        if csv:
            run.to_csv(csv)
        if tables:
            write_tables(comparison, tables)
    if stop:
        raise stop
    run.check_errors()


def _print_footer(run: Run, cap: Cap) -> None:
    if run.pending:
        print_text(f"UNFINISHED: {run.pending} episodes are left, so the means may cover different seeds or tasks.")
    if run.plan.model or run.spent.calls:
        print_spending(run.spent, cap)
    if run.path:
        print_text(f"The run is in {run.path}")
