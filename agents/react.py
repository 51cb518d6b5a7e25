"""The agent that asks a model to think, act and predict."""

from typing import Any

import gymnasium as gym

from ctwm_gym.agents.prompt import MAX_SHOTS, ReActPrompt, build_retry_prompt
from ctwm_gym.agents.reply_parser import ParsedReply, is_only_thought
from ctwm_gym.agents.tool_calls import parse_action, parse_question_reply
from ctwm_gym.decision import Call, Decision
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.llm.client import ModelClient
from ctwm_gym.llm.errors import ContentFilterError, ModelError
from ctwm_gym.meter import Reply
from ctwm_gym.percept import Percept

_MAX_ATTEMPTS = 2


class ReActAgent:
    """Asks a model at each step for a thought, an action, a prediction, its confidence and its evidence.

    It keeps no history: the model knows of earlier steps only what a memory wrapper shows it. A reply with no
    admissible action is retried once, and then becomes a `Decision.failure`. Use one agent for each running episode.
    If the environment sets `metadata["tools"]`, the model calls those tools natively; see `parse_tool_calls`.

    Args:
        model: The model's name, or a `ModelClient` that many agents share.
        shots: The number of few-shot examples, from 0 to 3.
        max_tokens: The token limit of a reply.
        settings: `base_url` and the other arguments of `ModelClient`.
    """

    def __init__(self, model: str | ModelClient, *, shots: int = 0, max_tokens: int = 256, **settings: Any) -> None:
        if isinstance(model, ModelClient) and settings:
            raise InputError(f"model is a ModelClient, so pass {', '.join(settings)} to the ModelClient instead.")
        self.shots = check_count("shots", shots, maximum=MAX_SHOTS)
        self.max_tokens = check_count("max_tokens", max_tokens, minimum=1)
        self.client = model if isinstance(model, ModelClient) else ModelClient(model, **settings)

    def reset(self, env: gym.Env[Any, Any], seed: int | None = None) -> None:
        """Start an episode.

        Args:
            env: The environment, just after its own `reset`.
            seed: A component of this episode's cache keys. With None, the cache is not used.
        """
        self._prompt = ReActPrompt(env, self.shots)
        self._seed = None if seed is None else int(seed)
        self._step = 0

    def skip(self) -> None:
        """Skip a step that was decided before a resume, so that later steps keep their cache keys."""
        self._step += 1

    def act(self, observation: Any, info: dict[str, Any]) -> Decision:
        """Request an action from the model.

        Args:
            observation: What `env.reset` or `env.step` returned.
            info: The `info` returned with it.

        Returns:
            The decision, with all the calls that were made for it.

        Raises:
            ModelError: If the server gives no reply.
        """
        calls: list[Call] = []
        try:
            decision = self._decide(observation, info, calls)
        except ContentFilterError as error:
            decision = Decision("", calls=(*calls, *error.calls), failure=error.reason)
        except ModelError as error:
            error.calls = (*calls, *error.calls)
            raise
        self._step += 1
        return decision

    def _decide(self, observation: Any, info: dict[str, Any], calls: list[Call]) -> Decision:
        """Add each call to `calls` as it is made, so that none is lost to a later error."""
        names, actions = self._prompt.choices.list_actions(info)
        messages = self._prompt.messages(observation, info)
        if messages is None:
            return Decision(actions[0])
        percept = info.get("percept") or Percept("", None)
        question, tools = self._prompt.is_question(info), self._prompt.get_tools(info)

        def parse(reply: Reply) -> ParsedReply:
            return parse_question_reply(reply) if question else parse_action(reply, names, tools)

        def is_usable_if_truncated(text: str) -> bool:
            """A reply with only a thought needs no higher `max_tokens`: the retry asks for the action first."""
            return is_only_thought(text) or parse(Reply(text, (), cut_off=True)).action is not None

        for attempt in range(_MAX_ATTEMPTS):
            # Unseeded episodes are meant to differ, so they share no replies.
            key = None if self._seed is None else (self._seed, percept.world, self._step, attempt)
            reply = self.client.complete(
                messages, max_tokens=self.max_tokens, key=key, usable=is_usable_if_truncated, tools=tools
            )
            calls += reply.calls
            parsed = parse(reply)
            if parsed.choice is not None or (parsed.action is not None and not len(names)):
                return Decision(
                    action=parsed.action if parsed.choice is None else actions[parsed.choice],
                    prediction=_normalize_state_id(parsed.prediction, percept.state, messages[-1]["content"]),
                    confidence=parsed.confidence,
                    evidence_rank=parsed.evidence_rank,
                    thought=parsed.thought,
                    calls=tuple(calls),
                )
            messages = build_retry_prompt(
                messages, parsed.action, question=question, listed=bool(len(names)), has_tools=bool(tools)
            )
        failure = "unparsable reply" if parsed.action is None else "inadmissible action"
        return Decision("", thought=parsed.thought, calls=tuple(calls), failure=failure)


def _normalize_state_id(prediction: str | None, state: str, prompt: str) -> str | None:
    """Where ids are in lower case, "S45" means "s45", unless the prompt itself spells it so."""
    if prediction is not None and state.islower() and prediction not in prompt:
        return prediction.lower()
    return prediction
