"""Prompt construction for the ReAct agent."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from ctwm_gym.agents.choices import Choices
from ctwm_gym.agents.tool_calls import Tools, get_parameter_names
from ctwm_gym.decision import Messages
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.llm.request import make_tool_messages
from ctwm_gym.memory import LEGEND, parse
from ctwm_gym.memory.rendering import MARK
from ctwm_gym.percept import Percept
from ctwm_gym.tokens import TokenCounter, estimate_tokens

MAX_SHOTS = 3
_DEFAULT_INSTRUCTIONS = "Act in this environment to earn the most reward."
# The format is described in prose, since small models echo a reply template verbatim.
_ACTION_FORMAT = (
    "Reply in five short lines that start with Thought:, Action: ({action}), Prediction: (next state), "
    "Confidence: (0 to 1) and Evidence: (number of the memory hint used, or 0)."
)
_SHORT_FORMAT = "Reply in two short lines that start with Thought: and Action: ({action})."
_ANSWER_FORMAT = "Reply with brief reasoning after Thought:, and then your answer after Answer:."
_TOOL_FORMAT = "Take your next step by calling a tool, or reply in words if no tool applies."
_QUESTION = "Which one action do you take? Reply in the five lines."
_SHORT_QUESTION = "Which one action do you take? Reply in the two lines."


class ReActPrompt:
    """Builds the prompt of each step of an episode, from that step alone. Create it after `env.reset`.

    Args:
        env: An environment with a `Text` or `Discrete` action space.
        shots: The number of few-shot examples, from 0 to 3.
    """

    def __init__(self, env: gym.Env[Any, Any], shots: int = 0) -> None:
        if not isinstance(env.action_space, gym.spaces.Text | gym.spaces.Discrete):
            raise InputError(f"ReActPrompt requires a Text or Discrete action space, got {env.action_space}.")
        self.choices = Choices(env.action_space, env.metadata.get("action_names"))
        self._instructions: str = env.metadata.get("instructions") or _DEFAULT_INSTRUCTIONS
        self._asks_questions = bool(env.metadata.get("asks_questions"))
        policy = env.get_wrapper_attr("policy") if env.has_wrapper_attr("policy") else None
        self._has_stable_prefix = getattr(policy, "has_stable_prefix", False)
        self._tools: Tools = env.metadata.get("tools") or ()
        get_parameter_names(self._tools)
        examples = env.get_wrapper_attr("examples")() if shots and env.has_wrapper_attr("examples") else ()
        if len(examples) < check_count("shots", shots, maximum=MAX_SHOTS):
            raise InputError(f"shots={shots} requires that many examples(), but this environment has {len(examples)}.")
        self._action_turns = [turn for example in examples[:shots] for turn in _format_action_example(*example)]
        self._answer_turns = [turn for example in examples[:shots] for turn in _format_answer_example(*example)]

    def messages(self, observation: Any, info: dict[str, Any]) -> Messages | None:
        """Return the chat messages for a step's `observation` and `info`, or None if it needs no model call."""
        percept: Percept | None = info.get("percept")
        actions, _ = self.choices.list_actions(info)
        if percept is not None and percept.cue is None and len(actions):
            return None
        text = str(observation)
        if percept is not None and percept.pinned:
            text = _include_line_once(text, percept.pinned)
        observation_text = parse(text).observation
        if self._has_stable_prefix and observation_text != text:  # Only the start of a prompt can be cached.
            text = f"{text[len(observation_text) + 1 :]}\n{MARK} ends\n{observation_text}"
        if self.is_question(info):
            system = _make_message("system", f"{self._instructions}\n{_ANSWER_FORMAT}")
            return (system, *self._answer_turns, _make_message("user", text))
        # Included even when the memory is empty, so that the fixed prompt is the same for every policy.
        legend = f"{LEGEND}\n" if "memory_context" in info else ""
        if self._tools and not len(actions):
            system = _make_message("system", f"{self._instructions}\n{legend}{_TOOL_FORMAT}")
            return (system, *self._action_turns, _make_message("user", text))
        # A state whose id is a digest can be neither read nor predicted.
        has_digest = percept is not None and percept.digest
        reply_format, question = (_SHORT_FORMAT, _SHORT_QUESTION) if has_digest else (_ACTION_FORMAT, _QUESTION)
        action = "one listed action" if len(actions) else "one action, as you would type it"
        system = _make_message("system", f"{self._instructions}\n{legend}{reply_format.format(action=action)}")
        state = None if percept is None or has_digest else percept.state
        lines = [text, *_list_missing_lines(observation_text, state, actions), question]
        return (system, *self._action_turns, _make_message("user", "\n".join(lines)))

    def get_tools(self, info: dict[str, Any]) -> Tools:
        """Return the tools to send with the step that has this `info`: `metadata["tools"]`, or none for a question."""
        return () if self.is_question(info) else self._tools

    def is_question(self, info: dict[str, Any]) -> bool:
        """Return whether the step is a question: `info` lists no actions, and its percept is an aside or the
        environment sets `asks_questions`.
        """
        percept: Percept | None = info.get("percept")
        return (self._asks_questions or bool(percept and percept.aside)) and not len(self.choices.list_actions(info)[0])

    def count_tokens(self, observation: Any, info: dict[str, Any], count: TokenCounter = estimate_tokens) -> int | None:
        """Return the number of tokens in the step's messages and tools by `count`, or None if it needs no call.

        The tokens of the server's chat template are not included.
        """
        if (messages := self.messages(observation, info)) is None:
            return None
        return sum(count(message["content"]) for message in make_tool_messages(self.get_tools(info)) + messages)


def build_retry_prompt(
    messages: Messages, invalid_action: str | None, *, question: bool, listed: bool, has_tools: bool
) -> Messages:
    """Return `messages` with a correction appended. `invalid_action` is the first reply's action, if any."""
    error_note = "" if invalid_action is None else f'"{invalid_action}" is not listed. '
    action = "one listed action" if listed else "one action"
    remedy = 'Start with "Answer:".' if question else f'Start with "Action:" and {action}.'
    if has_tools and not listed:
        remedy = "Call one of the given tools, with a JSON object as its arguments."
    *previous_messages, last = messages
    return (*previous_messages, _make_message("user", f"{last['content']}\n{error_note}{remedy}"))


def _list_missing_lines(observation: str, state: str | None, actions: Sequence[str]) -> list[str]:
    """Return lines for the state id, which hints refer to, and the actions, unless `observation` has them."""
    lines = observation.split("\n")
    missing = []
    if state is not None and state not in lines and f"State: {state}" not in lines:
        missing.append(f"State: {state}")
    listings = (line for line in lines if line.startswith("Actions: "))
    if len(actions) and not any(all(action in line for action in actions) for line in listings):
        missing.append(f"Actions: {', '.join(actions)}")
    return missing


def _include_line_once(text: str, line: str) -> str:
    before, separator, after = text.partition(line)
    if not separator:
        return f"{line}\n{text}"
    return before + line + re.sub(rf"\n{re.escape(line)}(?=\n|$)", "", after)


def _format_action_example(observation: str, thought: str, action: str) -> Messages:
    """Format an example whose prediction agrees with the hints in its own `observation`."""
    expected = "Prediction: ?\nConfidence: 0\nEvidence: 0"
    for rank, hint in enumerate(parse(observation).transitions, 1):
        if hint.action == action:
            expected = f"Prediction: {hint.next_state}\nConfidence: 0.5\nEvidence: {rank}"
            break
    reply = f"Thought: {thought}\nAction: {action}\n{expected}"
    return _make_message("user", f"{observation}\n{_QUESTION}"), _make_message("assistant", reply)


def _format_answer_example(observation: str, thought: str, answer: str) -> Messages:
    return _make_message("user", observation), _make_message("assistant", f"Thought: {thought}\nAnswer: {answer}")


def _make_message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
