"""LongMemEval's official formats: hypothesis files, judge verdicts and their summary."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct

from ctwm_gym.agents import Judge
from ctwm_gym.envs.longmemeval import QuestionFile
from ctwm_gym.envs.longmemeval.dataset import get_record_name
from ctwm_gym.errors import InputError
from ctwm_gym.experiments.judging import check_verdicts, grade_answers
from ctwm_gym.experiments.longmemeval._recall import estimate_success_rate
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.statistics import Estimate, estimate
from ctwm_gym.io.files import write_file
from ctwm_gym.io.json_scan import scan_json
from ctwm_gym.step import Outcome

_Path = str | os.PathLike[str]


class _Hypothesis(Struct):
    question_id: str
    hypothesis: str | int | float


class JudgeLabel(Struct, omit_defaults=True):
    model: str
    label: bool
    no_verdict: bool = False
    """The judge said neither yes nor no. As in the official script, the answer then counts as wrong."""


class JudgedAnswer(_Hypothesis):
    """A line of the official judge's output."""

    autoeval_label: JudgeLabel


class JudgedSummary(Struct, frozen=True):
    """The official summary. Abstention questions count in their own type too."""

    judge: str
    by_type: dict[str, Estimate]
    type_average: float
    overall: Estimate
    abstention: Estimate | None
    no_verdict: int
    unanswered: int
    """Questions of the file with no hypothesis. Every accuracy excludes them."""


def write_hypotheses(answers: Iterable[tuple[str, str]], path: _Path) -> None:
    """Write `answers`, pairs of a question id and its answer, to `path` in the official format."""
    _write_lines([_Hypothesis(*pair) for pair in answers], path)


def read_hypotheses(path: _Path) -> dict[str, str]:
    """Return the answers, by question id, of the JSON Lines or JSON array file at `path`."""
    return {line.question_id: str(line.hypothesis) for line in _read_lines(path, _Hypothesis)}


def write_verdicts(verdicts: Iterable[JudgedAnswer], path: _Path) -> None:
    """Write `verdicts` to `path` in the official judge's format."""
    _write_lines(list(verdicts), path)


def read_verdicts(path: _Path) -> list[JudgedAnswer]:
    """Return the verdicts that `write_verdicts` or the official judge wrote to `path`, in file order."""
    return _read_lines(path, JudgedAnswer)


def judge_answers(
    answers: Mapping[str, str], questions: QuestionFile, judge: Judge, *, workers: int = 4
) -> list[JudgedAnswer]:
    """Grade the answers of a hypothesis file. Every id is checked before the first billed call.

    Args:
        answers: Answers by question id.
        questions: The file of those questions.
        judge: The grading model.
        workers: The number of concurrent calls.

    Returns:
        A verdict for each answer, in order.
    """
    cases = [(questions.without_history(question_id), answer) for question_id, answer in answers.items()]
    return [
        JudgedAnswer(question.id, answer, JudgeLabel(judge.client.model, bool(verdict), no_verdict=verdict is None))
        for (question, answer), verdict in zip(cases, grade_answers(cases, judge, workers), strict=True)
    ]


def summarise_verdicts(verdicts: Iterable[JudgedAnswer], questions: QuestionFile) -> JudgedSummary:
    """Compute the official summary of `verdicts` on `questions`: accuracy by type, overall and on abstention."""
    verdicts = list(verdicts)
    check_verdicts([not each.autoeval_label.no_verdict for each in verdicts if str(each.hypothesis).strip()])
    judged = [(questions.without_history(each.question_id), each.autoeval_label.label) for each in verdicts]
    by_type = {
        name: estimate_success_rate(is_correct for question, is_correct in judged if question.type == name)
        for name in sorted({question.type for question, _ in judged})
    }
    return JudgedSummary(
        judge=", ".join(sorted({each.autoeval_label.model for each in verdicts})),
        by_type=by_type,
        type_average=fmean(each.mean for each in by_type.values()),
        overall=estimate_success_rate(is_correct for _, is_correct in judged),
        abstention=estimate((is_correct for question, is_correct in judged if question.abstention), successes=True),
        no_verdict=sum(each.autoeval_label.no_verdict for each in verdicts),
        unanswered=len(questions) - len(judged),
    )


def _write_lines(lines: list[Any], path: _Path) -> None:
    _check_distinct(lines, path)
    # ASCII only: the official scripts open the file in the locale encoding.
    write_file(path, "".join(f"{json.dumps(line)}\n" for line in msgspec.to_builtins(lines)).encode("ascii"))


def _read_lines[AnswerLine: _Hypothesis](path: _Path, line_type: type[AnswerLine]) -> list[AnswerLine]:
    lines = []
    for number, record in enumerate(scan_json(Path(path).expanduser()), 1):
        try:
            lines.append(msgspec.convert(record.value, line_type))
        except msgspec.ValidationError as error:
            name = get_record_name(record.value, number)
            raise InputError(f"Malformed in {path}: question {name}: {error}. Correct that record.") from error
    if not lines:
        raise InputError(f"{path} contains no answers. Expected one JSON object per line, with a question_id.")
    _check_distinct(lines, path)
    return lines


def _check_distinct(lines: Iterable[_Hypothesis], path: _Path) -> None:
    if duplicates := [name for name, count in Counter(line.question_id for line in lines).items() if count > 1]:
        raise InputError(f"Question {duplicates[0]} is answered twice for {path}. Keep one answer.")


def export_hypotheses(run: Run, folder: str | os.PathLike[str]) -> dict[Path, int]:
    """Write a run's answers as official hypothesis files, one for each cell and seed.

    Args:
        run: A run of LongMemEval. A question whose episode did not finish gets an empty answer, which is wrong.
        folder: The output directory.

    Returns:
        Each file with its number of answers.
    """
    answer_counts = {}
    for number, cell in enumerate(run.plan.cells, 1):
        by_seed = defaultdict(list)
        for episode in run.select(*cell.labels):
            if episode.options and "question_id" in episode.options:
                answer = episode.final_action if episode.outcome == Outcome.TERMINATED else None
                by_seed[episode.seed].append((episode.options["question_id"], answer or ""))
        # The number distinguishes labels that differ only in case or punctuation.
        name = re.sub(r"[^\w.=]+", "-", run.cell_label(cell))[:100]
        for seed, answers in by_seed.items():
            path = Path(folder, f"{number}-{name}-seed{seed}.jsonl")
            write_hypotheses(answers, path)
            answer_counts[path] = len(answers)
    if not answer_counts:
        raise InputError("This run has no LongMemEval episode. Make one with `compare --env longmemeval`.")
    return answer_counts
