"""`ctwm-gym replay`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated

import typer

from ctwm_gym.cli import _options as options
from ctwm_gym.cli._printing import print_comparison, print_json, print_table, print_text
from ctwm_gym.errors import CTWMError


def replay(
    run_directory: Annotated[Path, typer.Argument(help="A run directory, from compare --out.")],
    memory: options.Memory = None,
    baseline: Annotated[str | None, typer.Option(help="The memory whose paths to take: graph, or the first.")] = None,
    budget: options.Budget = None,
    as_json: options.Json = False,
    cache_directory: options.CacheDirectory = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Replay recorded actions under other memories, and split a live gap into retrieval and path."""
    from ctwm_gym import experiments
    from ctwm_gym.experiments.tables import format_difference, make_table

    run = experiments.load_run(run_directory)
    with options.open_execution(cache_directory=cache_directory, workers=workers, scheduler=scheduler) as execution:
        result = experiments.replay(run, memory, baseline=baseline, budget=budget, execution=execution)
    comparison = experiments.compare(result.run, result.baseline)
    if as_json:
        fields = {name: getattr(result, name) for name in ("baseline", "equals_live", "left_out", "gaps")}
        print_json(fields | {"replayed": comparison})
    else:
        print_text(f"Every memory on the recorded paths of {result.baseline}. No model was called.")
        print_comparison(comparison)
        headers = {metric.name: metric.header for block in comparison.blocks for metric in block.columns}
        rows_by_title = defaultdict(list)
        for gap in result.gaps:
            title = f"{gap.env}, agent {gap.agent}: the gap in {headers[gap.metric]}"
            rows_by_title[title].append([gap.memory, *map(format_difference, (gap.live, gap.retrieval, gap.path))])
        for title, rows in rows_by_title.items():
            print()
            print_text(title)
            print_table(make_table(title, ["memory", "live", "= retrieval", "+ path"], rows))
        if result.left_out:
            print_text(f"{result.left_out} episodes of {result.baseline} had not finished, and were not replayed.")
        if result.equals_live:
            print_text(f"The replay of {result.baseline} equals its live run.")
    if not result.equals_live:
        raise CTWMError(
            f"The replay of {result.baseline} differs from its live run: its code has changed, or it draws random "
            "numbers from outside store.rng. Run the experiment again in a new directory."
        )
