"""Evidence recall and the official retrieval metrics, per episode and per question type."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import gymnasium as gym
from msgspec import Struct

from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.statistics import Estimate, by_unit, estimate

ALL = "all"
_METRICS = ("key_sentence_recall", "evidence_recall", "evidence_share", "partly_shown", "memory_tokens")


class RecallRow(Struct, frozen=True):
    """One memory and budget on one type of question, or on `ALL`."""

    memory: str
    budget: int | None
    type: str
    recall: Estimate
    """Evidence recall, in whole turns."""
    key_sentence_recall: Estimate | None
    """Over the questions that have key sentences."""
    means: dict[str, float]
    """Each score's mean over the questions that have it."""
    n_official: int
    """The questions that the official metrics cover: those with evidence in a user's turn."""


def is_tuning(question_id: str) -> bool:
    """Split the questions in two by a hash of their id. An abstention goes with the question that it was made from.

    Args:
        question_id: A question's id.

    Returns:
        Whether it is in the half that a retriever may be tuned on.
    """
    return hashlib.sha256(question_id.removesuffix("_abs").encode()).digest()[0] % 2 == 0


def recall_by_type(run: Run) -> list[RecallRow]:
    """Average the metrics that need no model, by question type.

    Args:
        run: A run of LongMemEval.

    Returns:
        For each memory and budget, a row for all answerable questions and then one for each type.
    """
    rows = []
    for cell in run.plan.cells:
        scored = [episode for episode in run.select(*cell.labels) if "evidence_recall" in episode.scores]
        for name in [ALL, *sorted({episode.group for episode in scored if episode.group})] if scored else ():
            episodes = [episode for episode in scored if name in (ALL, episode.group)]
            rows.append(_make_recall_row(cell.swept or cell.memory.label, cell.budget, name, episodes))
    return rows


def _make_recall_row(memory: str, budget: int | None, question_type: str, episodes: Sequence[Episode]) -> RecallRow:
    names = dict.fromkeys(name for episode in episodes for name in episode.scores if name in _METRICS or "@" in name)
    return RecallRow(
        memory=memory,
        budget=budget,
        type=question_type,
        recall=estimate_success_rate(by_unit(episodes, "evidence_recall").values()),
        key_sentence_recall=estimate(by_unit(episodes, "key_sentence_recall").values(), successes=True),
        means={name: fmean(by_unit(episodes, name).values()) for name in names},
        n_official=len(by_unit(episodes, "turn_recall_any@1")),
    )


def score_episode(env: gym.Env[Any, Any], info: Mapping[str, Any]) -> dict[str, float]:
    """Score what the memory showed for a LongMemEval question.

    Args:
        env: The environment, with or without its wrappers.
        info: The `info` that came with the question.

    Returns:
        `key_sentence_recall` where the question has key sentences, `evidence_recall`, `evidence_share`,
        `partly_shown`, and the official metrics, such as `session_ndcg_any@5`. It is empty when the question has no
        evidence to find.
    """
    question = env.get_wrapper_attr("question")
    if question.abstention or not question.evidence:
        return {}
    return dict(env.get_wrapper_attr("suite").score_memory(question, info))


def estimate_success_rate(outcomes: Iterable[float]) -> Estimate:
    """Return the success rate of nonempty `outcomes`, with Wilson's interval."""
    success_rate = estimate(outcomes, successes=True)
    assert success_rate is not None
    return success_rate
