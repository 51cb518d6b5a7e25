"""LongMemEval's metrics: evidence recall and retrieval metrics with no model, and judged answers with one."""

from ctwm_gym.experiments.longmemeval._answers import (
    JudgedSummary,
    export_hypotheses,
    judge_answers,
    read_hypotheses,
    read_verdicts,
    summarise_verdicts,
    write_hypotheses,
    write_verdicts,
)
from ctwm_gym.experiments.longmemeval._recall import ALL, RecallRow, is_tuning, recall_by_type, score_episode

__all__ = [
    "ALL",
    "JudgedSummary",
    "RecallRow",
    "export_hypotheses",
    "is_tuning",
    "judge_answers",
    "read_hypotheses",
    "read_verdicts",
    "recall_by_type",
    "score_episode",
    "summarise_verdicts",
    "write_hypotheses",
    "write_verdicts",
]
