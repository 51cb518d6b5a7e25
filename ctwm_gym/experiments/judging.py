"""Model grading of the answers of a conversation benchmark."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import copy
from itertools import chain, repeat
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from ctwm_gym.agents import Judge
from ctwm_gym.envs.conversation import ConversationEnv, Question
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.journal import read_decisions
from ctwm_gym.experiments.registry import make_env
from ctwm_gym.experiments.results import Run
from ctwm_gym.llm.errors import RequestError
from ctwm_gym.step import Outcome
from ctwm_gym.suite import Metric

JUDGED_ACCURACY = "judged_accuracy"
AnsweredQuestion = tuple[Question, str]


def grade_answers(cases: Iterable[AnsweredQuestion], judge: Judge, workers: int) -> list[bool | None]:
    """Grade answers, each distinct one once. An empty answer is wrong, and the judge is not asked about it.

    Args:
        cases: Each question with the answer to grade.
        judge: The grading model.
        workers: The number of concurrent calls.

    Returns:
        For each case, whether it is correct, or None where the judge gave no verdict.

    Raises:
        ModelError: On a server failure or a reached cap. Neither counts as a wrong answer.
    """
    bound_judge = copy(judge)
    bound_judge.client = judge.client.bind_scope()  # The pool's threads do not inherit the caller's meter.

    def grade_case(case: tuple[str, str, str, str, bool]) -> bool | None:
        question, reference, answer, question_type, abstention = case
        if not answer.strip():
            return False
        try:
            return bound_judge.grade(question, reference, answer, question_type=question_type, abstention=abstention)
        except RequestError:
            return None

    requests = [
        (question.text, question.answer, answer, question.type, question.abstention) for question, answer in cases
    ]
    distinct = list(dict.fromkeys(requests))
    with ThreadPoolExecutor(check_count("workers", workers, 1)) as pool:
        verdicts = dict(zip(distinct, pool.map(grade_case, distinct), strict=True))
    return [verdicts[case] for case in requests]


def check_verdicts(has_verdict: Sequence[bool]) -> None:
    """Raise `InputError` if no answer got a verdict, since the accuracy would be reported as 0."""
    if has_verdict and not any(has_verdict):
        raise InputError("The judge gave no verdict on any answer. Use a model that can reply yes or no.")


def judge_run(run: Run, judge: Judge, *, workers: int = 4) -> Run:
    """Grade every answer in a run of conversation benchmarks.

    Args:
        run: The run. Its data files must be at their recorded paths.
        judge: The grading model. To cap or cache its calls, call this in a `ctwm_gym.meter.EpisodeMeter`.
        workers: The number of concurrent calls.

    Returns:
        The same results, for `compare`, with `judged_accuracy` as their first metric. The run directory is not changed.
    """
    answers = dict(_iter_answers(run))
    cases = list(chain.from_iterable(answers.values()))
    if not any(answer.strip() for _, answer in cases):
        raise InputError("The run contains no answer to judge. Run a conversation benchmark with --model.")
    verdicts = grade_answers(cases, judge, workers)
    check_verdicts(
        [is_correct is not None for (_, answer), is_correct in zip(cases, verdicts, strict=True) if answer.strip()]
    )
    note = f"Judged accuracy is model-labelled, by {judge.client.model}. A question with no answer counts as wrong."
    if no_verdict_count := verdicts.count(None):
        note += f" So do the answers on which the judge said neither yes nor no: {no_verdict_count}."
    metric = Metric(JUDGED_ACCURACY, "judged accuracy", note, binary=True, if_unfinished=0, of_agent=True)
    verdict_iterator = iter(verdicts)
    graded = {
        index: [(question.type, bool(next(verdict_iterator))) for question, _ in pairs]
        for index, pairs in answers.items()
    }
    episodes = [_add_verdicts(each, graded[each.index]) if each.index in graded else each for each in run.episodes]
    judged_envs = {episode.env for episode in run.episodes if episode.index in answers}
    suites = {
        label: replace(suite, metrics=(metric, *suite.metrics)) if label in judged_envs else suite
        for label, suite in run.plan.suites.items()
    }
    return Run(replace(run.plan, suites=suites), episodes, None, run.spent)


def _iter_answers(run: Run) -> Iterator[tuple[int, list[AnsweredQuestion]]]:
    """Yield each conversation episode's index and answers. An unreached question has an empty answer."""
    run.check_data()
    for label, env_spec in {cell.env.label: cell.env for cell in run.plan.cells}.items():
        with closing(make_env(env_spec)) as wrapped_env:
            if isinstance(env := wrapped_env.unwrapped, ConversationEnv):
                for episode in run.select(env=label):
                    questions = env.load((episode.options or {})[env.episode_option])
                    answers = _read_episode_answers(run, episode, questions, env.action_space)
                    # A history is large, and grading does not need it.
                    yield episode.index, [(replace(question, sessions=()), answer) for question, answer in answers]


def _read_episode_answers(
    run: Run, episode: Episode, questions: Sequence[Question], space: Any
) -> list[AnsweredQuestion]:
    if episode.outcome != Outcome.TERMINATED:
        return [(question, "") for question in questions]
    if len(questions) == run.plan.trials == 1:  # This needs no journal.
        return [(questions[0], episode.final_action or "")]
    steps = [*repeat(None, len(questions[0].sessions)), *questions] * run.plan.trials
    decisions = list(read_decisions(run.get_journal_path(episode), space))
    if len(decisions) != len(steps):
        raise InputError(f"{run.get_journal_path(episode)} is corrupt. Restore it, or use a new output directory.")
    return [(question, decision.action) for question, decision in zip(steps, decisions, strict=True) if question]


def _add_verdicts(episode: Episode, verdicts: list[tuple[str, bool]]) -> Episode:
    """Return `episode` with its judged accuracy, overall and per question type."""
    groups = dict(episode.step_groups)
    for name in dict(verdicts):
        scores = [is_correct for question_type, is_correct in verdicts if question_type == name]
        groups[name] = groups.get(name, {}) | {JUDGED_ACCURACY: (fmean(scores), len(scores))}
    return replace(
        episode,
        metrics=episode.metrics | {JUDGED_ACCURACY: fmean(is_correct for _, is_correct in verdicts)},
        weights=episode.weights | {JUDGED_ACCURACY: len(verdicts)},
        step_groups=groups,
    )
