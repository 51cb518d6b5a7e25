"""`ctwm-gym judge`."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ctwm_gym.cli import _options as options
from ctwm_gym.cli._printing import print_comparison, print_json
from ctwm_gym.cli._spending import print_spending

if TYPE_CHECKING:
    from ctwm_gym.agents import Judge
    from ctwm_gym.experiments import Cap

OFFICIAL_JUDGE = "gpt-4o-2024-08-06"
JudgeModel = Annotated[str, typer.Option(help="The judge. The key is $OPENAI_API_KEY.")]
JudgeWorkers = Annotated[int, typer.Option(min=1, help="The number of concurrent calls.")]
JudgeCapTokens = Annotated[int | None, typer.Option(help="Stop before this command pays for more tokens than this.")]
JudgeCapCost = Annotated[float | None, typer.Option(help="Stop before this command costs more. Needs --price.")]


def judge(
    run: Annotated[Path, typer.Argument(help="A run directory of a conversation benchmark, with a model agent.")],
    model: JudgeModel = OFFICIAL_JUDGE,
    base_url: options.BaseUrl = None,
    baseline: options.Baseline = None,
    cap_tokens: JudgeCapTokens = None,
    cap_cost: JudgeCapCost = None,
    price: options.Price = None,
    cache_directory: options.CacheDirectory = None,
    workers: JudgeWorkers = 4,
    as_json: options.Json = False,
) -> None:
    """Grade a run's answers with a model, and compare the memories' accuracy. Verdicts are paid for only once."""
    from ctwm_gym import experiments
    from ctwm_gym.experiments.judging import judge_run

    loaded_run = experiments.load_run(run)
    experiments.compare(loaded_run, baseline)  # Validates baseline before any billed call.
    cap = options.make_cap(cap_tokens, cap_cost, price)
    with open_metered_judge(model, base_url, cap, run, cache_directory) as grader:
        judged = judge_run(loaded_run, grader, workers=workers)
    (print_json if as_json else print_comparison)(experiments.compare(judged, baseline))


@contextmanager
def open_metered_judge(
    model: str, base_url: str | None, cap: Cap, source: Path, cache_directory: Path | None
) -> Iterator[Judge]:
    """Yield a judge whose calls are capped and cached. Their usage is printed to stderr, also after a failure.

    Verdicts are cached in the run directory `source`, or next to the file `source`, unless `cache_directory` is set.
    """
    from ctwm_gym.agents import Judge, ModelClient
    from ctwm_gym.llm.spending import UsageTracker
    from ctwm_gym.meter import EpisodeMeter

    tracker, source = UsageTracker(cap), source.expanduser()
    default_cache = source / "replies" if source.is_dir() else source.with_name(f"{source.name}.replies")
    meter = EpisodeMeter(tracker=tracker, cache=cache_directory or default_cache, cache_scope=str(source.resolve()))
    try:
        with meter, closing(ModelClient(model, base_url=base_url)) as client:
            yield Judge(client)
    finally:
        if tracker.spent.calls:
            with redirect_stdout(sys.stderr):
                print_spending(tracker.spent, cap)
