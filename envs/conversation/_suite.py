"""The suite and the scripted agent for conversation benchmarks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctwm_gym.decision import Decision
from ctwm_gym.envs.conversation.question import Question, evidence_shown
from ctwm_gym.step import Outcome, Step
from ctwm_gym.suite import Evidence, Metric, Suite, Verdict

EVIDENCE_RECALL = Metric(
    "evidence_recall",
    "evidence recall",
    "Evidence recall is the share of answerable questions whose evidence turns all stand whole in the memory's text. "
    "A chat has no graph, so Graph Memory is term overlap here.",
    binary=True,
    if_unfinished=0,
)
_NO_ANSWER = Decision("")


class Listener:
    """The scripted agent for conversations. It gives no answers, so only recall is scored."""

    def reset(self, env: Any, seed: int | None = None) -> None:
        """Start an episode. The agent has no state."""

    def act(self, observation: Any, info: dict[str, Any]) -> Decision:
        """Advance to the next session, or give an empty answer to a question."""
        actions = info["admissible_actions"]
        return Decision(actions[0]) if actions else _NO_ANSWER


class ConversationSuite(Suite):
    """The suite of a `ConversationEnv`. To add a metric, extend `score_memory` or `score_answer`, and `metrics`."""

    unit = "conversation"
    data_option = "path"
    memories = "ctwm,topk,contextual-bm25,bm25,graph,flat,sliding-window,full-history"
    metrics: tuple[Metric, ...] = (EVIDENCE_RECALL,)

    def score_memory(self, question: Question, info: Mapping[str, Any]) -> dict[str, float]:
        """Score the memory text in `info` for a `question` that has evidence.

        Returns:
            `evidence_recall`, which is 1 if every evidence turn is shown in full, and `evidence_share`, the fraction
                of those turns that are.
        """
        shown = evidence_shown(question, info)
        return {"evidence_recall": float(all(shown)), "evidence_share": sum(shown) / len(shown)}

    def score_answer(self, question: Question, step: Step) -> dict[str, float]:
        """Return metrics, by name, for the `step` that answered `question`. There are none by default.

        A failed answer is an empty string. This is not called for the scripted agent.
        """
        return {}

    def episodes(self, env: Any) -> tuple[dict[str, str], ...]:
        return tuple(env.episodes())

    def data_files(self, env: Any) -> tuple[Path, ...]:
        return (env.path,)

    def scripted_agent(self, env: Any) -> str:
        return "ctwm_gym.envs.conversation:Listener"

    def group_step(self, env: Any, step: Step) -> str | None:
        question = env.question_at(step.index)
        return question.type if question else None

    def score_step(self, env: Any, step: Step) -> dict[str, float]:
        if (question := env.question_at(step.index)) is None:
            return {}
        scores = self.score_answer(question, step) if _is_answer_attempt(step) else {}
        if question.evidence and not question.abstention:
            scores |= self.score_memory(question, _get_visible_info(step))
        return scores

    def verdict(self, env: Any, step: Step) -> Verdict | None:
        if (question := env.question_at(step.index)) is None:
            return None
        details = [("Question", question.text), ("Right answer", question.answer)]
        if _is_answer_attempt(step):
            details.append(("Agent's answer", step.decision.action or f"none: {step.decision.failure}"))
        if question.abstention or not question.evidence:
            return Verdict(None, "unanswerable" if question.abstention else "no labelled evidence", tuple(details))
        evidence = self._build_evidence(question, _get_visible_info(step))
        shown = all(item.shown for item in evidence)
        return Verdict(shown, "evidence shown" if shown else "evidence missed", tuple(details), evidence)

    def _build_evidence(self, question: Question, info: Mapping[str, Any]) -> tuple[Evidence, ...]:
        flags = evidence_shown(question, info)
        return tuple(Evidence(turn.text, flag) for turn, flag in zip(question.evidence, flags, strict=True))


def _is_answer_attempt(step: Step) -> bool:
    return step.decision != _NO_ANSWER


def _get_visible_info(step: Step) -> Mapping[str, Any]:
    """Return `step.info`, or an empty mapping if the prompt overflowed the model's context."""
    return {} if step.decision.failure == Outcome.CONTEXT_OVERFLOW else step.info
