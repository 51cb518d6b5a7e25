"""The options that several commands share, and the objects that they describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ctwm_gym.cli._printing import show_progress
from ctwm_gym.errors import InputError

if TYPE_CHECKING:
    from ctwm_gym.experiments import Cap, Execution

Memory = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[,OPTION=VALUE]",
        help="A built-in memory or module:Class. Repeat it, or list several: ctwm,tau=2,graph. Some built-in ones are "
        "ctwm, topk, bm25, graph, sliding-window, full-history and none.",
    ),
]
Budget = Annotated[int | None, typer.Option(help="Give every memory this many tokens per step.")]
Model = Annotated[
    str | None, typer.Option(help="The model of the agent and of memories that use one. The key is $OPENAI_API_KEY.")
]
BaseUrl = Annotated[str | None, typer.Option(help="An OpenAI-compatible server, such as http://127.0.0.1:8000/v1.")]
Data = Annotated[Path | None, typer.Option(help="The environment's data: a file or a directory.")]
Tokenizer = Annotated[str | None, typer.Option(help="A tiktoken or Hugging Face name. By default, an estimate.")]
Out = Annotated[Path | None, typer.Option(help="Store every step in this directory. The same command resumes it.")]
Episodes = Annotated[int | None, typer.Option(help="Run only the first N games or questions.")]
Baseline = Annotated[str | None, typer.Option(help="The memory to compare with: graph, or the first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only estimate the calls, tokens and cost.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Workers = Annotated[
    int | None, typer.Option(help="Processes for episodes that call no model. By default, one per core.")
]
Concurrency = Annotated[int, typer.Option(help="The number of concurrent model episodes.")]
Scheduler = Annotated[
    str | None, typer.Option(help="Run episodes that call no model on the Dask cluster at this address.")
]
Cache = Annotated[bool, typer.Option(help="Reuse model replies within the run.")]
CacheDirectory = Annotated[
    Path | None, typer.Option("--cache-dir", help="Share model replies with other runs that name this directory.")
]
CapTokens = Annotated[int | None, typer.Option(help="Stop before the run is billed for more tokens than this.")]
CapCost = Annotated[float | None, typer.Option(help="Stop before the run has cost more than this. Needs --price.")]
Price = Annotated[
    str | None,
    typer.Option(
        metavar="IN,OUT[,CACHED[,WRITE]]", help="Per million prompt, completion, cached and cache-write tokens."
    ),
]


def make_cap(tokens: int | None, cost: float | None, price: str | None) -> Cap:
    from ctwm_gym.experiments import Cap

    try:
        prices = None if price is None else tuple(float(part.strip().lstrip("$")) for part in price.split(","))
    except ValueError:
        raise InputError(f"--price must be two to four numbers, as in --price 0.15,0.60, got {price!r}.") from None
    return Cap(tokens, cost, prices)


@contextmanager
def open_execution(
    output_directory: Path | None = None, cache: bool = True, cache_directory: Path | None = None, **settings: Any
) -> Iterator[Execution]:
    """Yield an `Execution` that shows a progress bar. `settings` are its other fields."""
    from ctwm_gym.experiments import Execution

    with show_progress(output_directory) as progress:
        yield Execution(cache=cache and (cache_directory or True), progress=progress, **settings)
