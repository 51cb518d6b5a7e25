"""`ctwm-gym longmemeval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ctwm_gym.cli._options import BaseUrl, CacheDirectory, Json, Price, Workers, make_cap, open_execution
from ctwm_gym.cli._printing import print_json, print_table, print_text
from ctwm_gym.cli.judge import (
    OFFICIAL_JUDGE,
    JudgeCapCost,
    JudgeCapTokens,
    JudgeModel,
    JudgeWorkers,
    open_metered_judge,
)
from ctwm_gym.errors import InputError
from ctwm_gym.io.files import check_writable

if TYPE_CHECKING:
    from ctwm_gym.experiments.longmemeval import JudgedSummary, RecallRow
    from ctwm_gym.experiments.tables import CellValue

longmemeval = typer.Typer(
    name="longmemeval",
    help="Evidence recall with no model, and judged accuracy with one.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Questions = Annotated[Path | None, typer.Option(help="The questions. By default, the downloaded LongMemEval S.")]
_RECALL_MEMORIES = "ctwm,topk,bm25"
_MEAN_METRICS = ("partly_shown", "memory_tokens")
_OFFICIAL_METRICS = [
    f"{level}_{metric}" for level in ("session", "turn") for metric in ("recall_any@5", "recall_all@10", "ndcg_any@10")
]


@longmemeval.command("recall")
def measure_recall(
    path: Questions = None,
    memory: Annotated[list[str] | None, typer.Option(help=f"As for compare. [default: {_RECALL_MEMORIES}]")] = None,
    budget: Annotated[list[int] | None, typer.Option(help="In tokens; may be repeated. [default: 2000]")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Such as gpt2. By default tokens are estimated.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Use only this many questions.")] = None,
    workers: Workers = None,
    as_json: Json = False,
) -> None:
    """Key-sentence recall, evidence recall and the official retrieval metrics, by question type."""
    from ctwm_gym.envs.longmemeval import LongMemEvalEnv
    from ctwm_gym.experiments import Spec, run_experiment
    from ctwm_gym.experiments.longmemeval import recall_by_type

    spec = Spec(
        envs="longmemeval",
        memories=memory or _RECALL_MEMORIES,
        data=path,
        episodes=episodes,
        budget=list(dict.fromkeys(budget or [LongMemEvalEnv.metadata["memory_budget"]])),
        tokenizer=tokenizer,
    )
    with open_execution(workers=workers) as execution:
        run = run_experiment(spec, None, execution)
    run.check_errors()
    rows = recall_by_type(run)
    if not rows:
        raise InputError("No selected question has a turn marked `has_answer`, so recall is undefined. Check --path.")
    if as_json:
        print_json({"tokenizer": tokenizer or "estimate", "rows": rows})
    else:
        _print_recall(rows, f"{tokenizer or 'estimated'} tokens")


@longmemeval.command("hypotheses")
def write_hypothesis_files(
    run: Annotated[Path, typer.Argument(help="A run directory.")],
    out: Annotated[Path | None, typer.Option(help="A directory for the files. [default: RUN/hypotheses]")] = None,
) -> None:
    """Write a run's answers as official hypothesis files, one for each cell and seed."""
    from ctwm_gym.experiments import load_run
    from ctwm_gym.experiments.longmemeval import export_hypotheses

    loaded_run = load_run(run)
    for path, answers in export_hypotheses(loaded_run, out or run / "hypotheses").items():
        print(f"{path}: {answers} answers")
    if loaded_run.pending:
        print_text(f"UNFINISHED: these files lack the {loaded_run.pending} episodes that the run has not executed yet.")


@longmemeval.command("judge")
def judge_hypotheses(
    hypotheses: Annotated[Path, typer.Argument(help="JSON Lines of question_id and hypothesis.")],
    path: Questions = None,
    model: JudgeModel = OFFICIAL_JUDGE,
    base_url: BaseUrl = None,
    out: Annotated[Path | None, typer.Option(help="For the verdicts. [default: HYPOTHESES.eval-results-MODEL]")] = None,
    cap_tokens: JudgeCapTokens = None,
    cap_cost: JudgeCapCost = None,
    price: Price = None,
    cache_directory: CacheDirectory = None,
    workers: JudgeWorkers = 4,
    as_json: Json = False,
) -> None:
    """Grade answers with a model, and print the official summary. A second run pays only for what is new."""
    from urllib.parse import quote

    from ctwm_gym.envs.longmemeval import QuestionFile
    from ctwm_gym.experiments import longmemeval as scoring

    answers, questions = scoring.read_hypotheses(hypotheses), QuestionFile(path)
    out = out or Path(f"{hypotheses}.eval-results-{quote(model, safe='')}")
    if out.expanduser().resolve() == questions.path:
        raise InputError(f"--out {out} is the file of questions, which would be overwritten. Choose another path.")
    check_writable(out)
    cap = make_cap(cap_tokens, cap_cost, price)
    with open_metered_judge(model, base_url, cap, hypotheses, cache_directory) as grader:
        verdicts = scoring.judge_answers(answers, questions, grader, workers=workers)
    scoring.write_verdicts(verdicts, out)
    typer.echo(f"The verdicts are in {out}", err=True)
    (print_json if as_json else _print_summary)(scoring.summarise_verdicts(verdicts, questions))


@longmemeval.command("summary")
def summarize_verdict_file(
    verdicts: Annotated[Path, typer.Argument(help="What `judge`, or the official judge, wrote.")],
    path: Questions = None,
    as_json: Json = False,
) -> None:
    """Print the official summary of a judge's verdicts."""
    from ctwm_gym.envs.longmemeval import QuestionFile
    from ctwm_gym.experiments.longmemeval import read_verdicts, summarise_verdicts

    (print_json if as_json else _print_summary)(summarise_verdicts(read_verdicts(verdicts), QuestionFile(path)))


def _print_recall(rows: list[RecallRow], unit: str) -> None:
    from ctwm_gym.experiments.tables import make_table

    for memory, budget in dict.fromkeys((row.memory, row.budget) for row in rows):
        cell_rows = [row for row in rows if (row.memory, row.budget) == (memory, budget)]
        print_text(f"{memory}, with a budget of {budget} {unit}")
        header = ["type", "n", "key-sentence recall", "evidence recall", "partly shown", "tokens used"]
        recalls = (
            (row.type, row.recall.n, row.key_sentence_recall, row.recall, *map(row.means.get, _MEAN_METRICS))
            for row in cell_rows
        )
        print_table(make_table("recall", header, recalls))
        header = ["official metrics", "n", *(name.replace("_", " ", 1) for name in _OFFICIAL_METRICS)]
        scores = (
            (row.type, row.n_official, *map(row.means.get, _OFFICIAL_METRICS)) for row in cell_rows if row.n_official
        )
        print_table(make_table("official metrics", header, scores))
    print_text(
        "Intervals are 95%. Recall is not accuracy. Key sentences are model-labelled. The official metrics score each "
        "memory's ranking of the user's turns, or else the order shown; --json has them at every k."
    )


def _print_summary(judged: JudgedSummary) -> None:
    from ctwm_gym.experiments.tables import make_table

    print_text(f"Accuracy as judged by {judged.judge}, with 95% intervals")
    rates = {**judged.by_type, "overall": judged.overall, "abstention": judged.abstention}
    rows: list[list[CellValue]] = [[name, rate.n, rate] for name, rate in rates.items() if rate]
    rows.append(["average of types", None, judged.type_average])
    print_table(make_table("accuracy", ["type", "n", "accuracy"], rows))
    if judged.no_verdict:
        print_text(f"Answers that got no verdict, counted as wrong: {judged.no_verdict}")
    if judged.unanswered:
        print_text(f"Questions with no answer, left out: {judged.unanswered}")
