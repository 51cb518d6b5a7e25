"""Split a step into parts: who wrote each text, and which call each result answers."""

import re
from enum import IntEnum

from msgspec import Struct

from ctwm_gym.percept import ObservationParts

_MAX_COMMAND_LENGTH = 100
_MAX_NAME_LENGTH = 40
_CALL_PATTERN = re.compile(r"([\w.:/-]+)\((?:\{.*\})\)")
# The first argument is a lower-case command with a space, and the second is a phrase of at least three words.
_COMMENTED_CALL_PATTERN = re.compile(
    r'([\w.:/-]+\(\{"\w+":"(?=[^"A-Z ]+ )(?:[^"\\]|\\.)*+"),"\w+":"[A-Z][a-z-]+(?: [^" ]+){2,}"(.*)'
)
_ARGUMENT_PATTERN = re.compile(r':\s*("[^"\\]{3,}")')
_PROSE_PATTERN = re.compile(
    r"""[^\W\d_]{2}[.!?]["')*]*\s*\Z | [^\W\d_]\ \w+\?(?:["')*\s]|\Z) | \A[A-Z][a-z']*\ .*\w[.!?]\Z | [。！？]\s*\Z""",  # noqa: RUF001
    re.VERBOSE,
)
_PERSONAL_PATTERN = re.compile(
    r"(?:Yes|Sure|Thanks?)\b|No[,.]|.{0,120}?\b(?:I['’]m|I (?:do|have|want|need|would)|[Mm]y )"  # noqa: RUF001
)


class Role(IntEnum):
    """What a part of a step is. The first two are the agent's action, and the others are its observation."""

    PROSE = 0
    """A message that the agent wrote."""
    CALL = 1
    """A tool call, or any other command."""
    RESULT = 2
    """The output of a call."""
    USER = 3
    """A message that is known to be the user's."""
    REPLY = 4
    """The first observation, or the reply to prose, where no speaker is known. It is shown without a label."""


class Part(Struct, gc=False):
    """The text of one speaker in a step.

    Attributes:
        role: What the text is.
        text: The text.
        calls: For a result, the indices of the parts that may have produced it. It has several if that is uncertain.
    """

    role: Role
    text: str
    calls: tuple[int, ...] = ()


def get_tool_name(action_line: str) -> str | None:
    """Return the name in a line of the form `name({json})`, or None for any other line."""
    match = _CALL_PATTERN.fullmatch(action_line)
    return match[1] if match else None


def get_action_name(action: str) -> str | None:
    """Return the name of the last tool that `action` called, or the action itself if it is a short command."""
    is_command = len(action) <= _MAX_NAME_LENGTH and "\n" not in action and not action.endswith((".", "?", "!"))
    return get_tool_name(action[action.rfind("\n") + 1 :]) or (action if is_command else None)


def identify_call(call: str) -> str:
    """Return what is equal for two calls that repeat one action: the call, less a comment that follows a command."""
    match = _COMMENTED_CALL_PATTERN.fullmatch(call)
    return match[1] + match[2] if match else call


def split_parts(
    action: str | None, observation: str, observation_parts: ObservationParts = (), is_chat: bool = False
) -> list[Part]:
    """Return the parts of a step in reading order, with each result directly after its calls.

    Args:
        action: Optional prose and then one `name({json})` line for each tool call, or a command. None at a reset.
        observation: The text that followed.
        observation_parts: The messages of `observation`, if they are known.
        is_chat: Whether an earlier action had tool calls, so that prose without calls is addressed to the user.
    """
    known_calls = {call for _, call, _ in observation_parts}
    lines = [] if action is None else action.split("\n")
    calls: list[str] = []
    while lines and (lines[-1] in known_calls or get_tool_name(lines[-1])):
        calls.insert(0, lines.pop())
    prose = "\n".join(lines)
    if calls:
        messages = observation_parts or _pair_results(calls, observation)
        return _order_parts([Part(Role.PROSE, prose)] if prose else [], calls, messages)

    speakers = {speaker for speaker, _, _ in observation_parts}
    may_address_user = is_chat or speakers == {"user"} or bool(_PERSONAL_PATTERN.match(observation))
    is_answered_by_user = is_chat and speakers == {"user"}
    is_message = speakers != {"tool"} and (is_answered_by_user or _is_prose(action or "", may_address_user))
    if action is not None and not is_message:
        return [Part(Role.CALL, action), Part(Role.RESULT, observation, (0,))]
    parts = [] if action is None else [Part(Role.PROSE, action)]
    if observation_parts:
        return _order_parts(parts, [], observation_parts)
    return [*parts, Part(Role.USER if is_chat and action is not None else Role.REPLY, observation)]


def _is_prose(action: str, may_address_user: bool) -> bool:
    is_long = len(action) > _MAX_COMMAND_LENGTH or "\n" in action
    return (may_address_user and is_long) or _PROSE_PATTERN.search(action) is not None


def _pair_results(calls: list[str], observation: str) -> ObservationParts:
    """Pair calls with the lines of `observation` if there is one line for each, and no argument contradicts that."""
    results = observation.split("\n", len(calls))
    if len(calls) == 1 or len(results) != len(calls):
        return [("tool", None, observation)]
    arguments = [set(_ARGUMENT_PATTERN.findall(call)) for call in calls]
    for own_arguments, result in zip(arguments, results, strict=True):
        echoed = {argument for argument in set().union(*arguments) if argument in result}
        if echoed and not echoed & own_arguments:
            return [("tool", None, observation)]
    return [("tool", call, result) for call, result in zip(calls, results, strict=True)]


def _order_parts(parts: list[Part], calls: list[str], messages: ObservationParts) -> list[Part]:
    """Extend `parts` with the answered calls, then the other calls and results, then the user's messages."""
    unanswered, unpaired_results, user_parts = list(calls), [], []
    for speaker, call, text in messages:
        if speaker == "user":
            user_parts.append(Part(Role.USER, text))
        elif call is not None and call in unanswered:
            unanswered.remove(call)
            parts += [Part(Role.CALL, call), Part(Role.RESULT, text, (len(parts),))]
        else:
            unpaired_results.append(text)
    call_indices = tuple(range(len(parts), len(parts) + len(unanswered)))
    parts += [Part(Role.CALL, call) for call in unanswered]
    if unpaired_results:
        parts.append(Part(Role.RESULT, "\n".join(unpaired_results), call_indices))
    return parts + user_parts
