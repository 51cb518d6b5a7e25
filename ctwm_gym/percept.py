"""What an environment tells a memory, in `info["percept"]`. It holds only what observations already showed."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

type ObservationParts = Sequence[tuple[str, str | None, str]]
"""`(speaker, call, text)` for each message of an observation, which is their texts joined by newlines. The speaker is
"user" or "tool", and the call is the line of the action that a result answers, or None."""
type PartLengths = tuple[tuple[str, str | None, int], ...]
"""The same with the length of each text instead of the text, so that a stored step has its text once."""


class Fact(Struct, frozen=True, cache_hash=True, omit_defaults=True, gc=False):
    """One thing that was seen or said. It supersedes an older fact with the same subject and relation."""

    text: str
    """The whole fact, as a prompt shows it."""
    subject: str | None = None
    relation: str | None = None
    value: str | None = None
    speaker: str | None = None
    """Who said it, for a turn of a conversation: "user", "assistant" or a name."""
    time: str | None = None
    """When, in ISO 8601: "2023-05-20T02:21"."""
    kind: str | None = None
    """The name of the `Kind` that writes and ranks it. By default "turn" if it has a speaker, and else "fact"."""
    action: str | None = None
    """The action whose result this is, for a whole step of an environment that gives no percepts."""
    reward: float = 0.0
    """That action's reward."""
    parts: PartLengths = ()
    """The messages in that step's text, if they are known."""


class Percept(Struct, frozen=True, omit_defaults=True, gc=False):
    """One observation, in the terms that every memory understands.

    A memory wrapper makes percepts for any environment. An environment that knows more about its own text, such as
    its facts or its goal, can make them itself, and returns `percept.info()` as its `info`.
    """

    state: str
    """A stable id."""
    cue: str | None
    """The text to recall on. None when nothing is to be decided or predicted here."""
    actions: tuple[str, ...] = ()
    """The admissible actions. Empty when any text is an action."""
    facts: tuple[Fact, ...] = ()
    entities: tuple[str, ...] = ()
    """What this state holds."""
    leads: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """For an action, entities of a state that it can lead to."""
    goal: tuple[str, ...] = ()
    """The entities that the task asks for."""
    pinned: str | None = None
    """A line, such as the task, that every policy shows."""
    time: str | None = None
    """Now, in ISO 8601."""
    world: str = ""
    """Names the world, game or question. Memory never carries over into another one."""
    reward: float = 0.0
    """The reward of the step that led here. The memory wrapper fills it in."""
    terminated: bool = False
    truncated: bool = False
    """Whether that step ended the episode, as Gymnasium's `step` says. The memory wrapper fills both in."""
    raw: bool = False
    """The environment gave no percept, so the cue is the whole observation, and is stored unchanged."""
    digest: bool = False
    """The state id is a digest or a long text, and is not for a reader."""
    aside: bool = False
    """This is one of several questions about the past. A policy recalls for it, and observes neither it nor the
    answer, so that one question cannot help with the next."""
    parts: PartLengths = ()
    """The speaker, call and length of each message in a raw cue, if they are known. `measure_parts` makes them."""

    def info(self) -> dict[str, Any]:
        """The keys that every environment's `info` has."""
        return {"state": self.state, "admissible_actions": self.actions, "percept": self}


def measure_parts(parts: ObservationParts) -> PartLengths:
    """Return `parts` in the form of `Percept.parts`."""
    return tuple([(speaker, call, len(text)) for speaker, call, text in parts])


def slice_parts(text: str, lengths: PartLengths) -> ObservationParts:
    """Return the messages of `text`. This is the inverse of `measure_parts`."""
    parts, start = [], 0
    for speaker, call, length in lengths:
        parts.append((speaker, call, text[start : start + length]))
        start += length + 1
    return parts


def is_move(before: Percept, action: str, after: Percept) -> bool:
    """Whether a step is a transition, to be remembered and predicted.

    A stream that needs no decision makes none, and neither does an action that was not admissible.
    """
    if before.aside or after.aside:
        return False
    return before.cue is not None and after.cue is not None and (action in before.actions or not before.actions)
