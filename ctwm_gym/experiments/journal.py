"""An episode's journal of steps and its log of non-agent model calls, both JSON Lines.

The journal grows linearly: a memory block is stored as a delta from the previous block, a prompt refers to the block
and the previous prompt, a repeated observation or record is an index, and a streamed session refers to the data file.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import gymnasium as gym
from msgspec import Struct, field
from msgspec.structs import replace

from ctwm_gym.decision import Call, Decision
from ctwm_gym.errors import CTWMError
from ctwm_gym.io import stored
from ctwm_gym.memory import Record
from ctwm_gym.memory.rendering import HEADER
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.step import Step
from ctwm_gym.suite import Verdict
from ctwm_gym.wrappers.perceiver import get_action_text

_StoredRecord = Record | int | tuple[int, str | None]
"""An integer is an index into the records written out so far: each percept's facts, then those shown and written.
A pair is a new record that differs from the one at that index only by this excerpt."""
_StoredMessage = tuple[str, list[str]] | None
"""A role, and the content around each copy of the memory block. None is the same as in the prompt before."""
_StepResult = tuple[float, bool, bool]
"""A percept's reward, terminated and truncated. They are stored apart, so that equal percepts are stored once."""

_ANCHOR_LENGTH = 24
"""Characters that are searched for to find where two blocks overlap. A shorter overlap would save no space."""
_MAX_ANCHORS = 64
"""The maximum number of matches to try, so that a repetitive block does not take quadratic time."""


class RecordedStep(Struct, frozen=True):
    """An observation and the decision on it. A trial ends with its final observation, which has no decision."""

    index: int
    observation: str | None
    """The environment's text. The agent saw `observation + memory`."""
    percept: Percept
    memory: str
    """The pinned line, the core and the tail. `ctwm_gym.memory.parse` parses it."""
    memory_tokens: int
    shown: tuple[Record, ...]
    written: tuple[Record, ...]
    action: str | None
    decision: Decision | None
    """Its calls hold each prompt and reply."""
    reward: float
    verdict: Verdict | None = None
    """The suite's verdict on this step."""
    other_calls: tuple[Call, ...] = ()
    """The model calls of the memory, an embedder or a judge, up to the next observation."""


class _JournalLine(Struct, omit_defaults=True):
    percept: Percept | int
    """An integer is the index of the step that had the same percept and observation."""
    observation: str | None = None
    streamed_facts: int = 0
    pinned: str = ""
    extends: bool = False
    """`block` and `shown` are appended to those of the previous line."""
    overlap: tuple[str, int, int] | None = field(default=None, name="slides")
    """The block's first line, the length of the previous block's suffix that follows it before `block`, and the
    number of trailing records of the previous block that follow the first of `shown`."""
    block: str = ""
    tokens: int = 0
    shown: tuple[_StoredRecord, ...] = ()
    written: tuple[_StoredRecord, ...] = ()
    action: str | None = None
    decision: Decision | None = None
    prompts: tuple[list[_StoredMessage], ...] = ()
    reward: float = 0.0
    step_result: _StepResult | None = field(default=None, name="arrival")
    """None stands for the previous line's reward, with neither flag set."""
    verdict: Verdict | None = None
    is_aborted: bool = field(default=False, name="broke_off")
    """The episode was aborted at this step. A resume decides this step again."""


def split_memory(context: str) -> tuple[str, str]:
    """Split a `memory_context` into its pinned line and its block."""
    start = context.find(HEADER)
    return (context, "") if start < 0 else (context[:start], context[start:])


def strip_memory(observation: str, info: dict[str, Any]) -> str:
    """Return `observation` without its memory context."""
    return observation.removesuffix(info["memory_context"])


class JournalWriter:
    """Appends steps. After a resume it checks that the stored steps are reproduced."""

    def __init__(self, path: Path, action_space: gym.Space[Any], streams_from_file: bool) -> None:
        self._path, self._space, self._streams = path, action_space, streams_from_file
        lines = list(stored.read_complete_lines(path))
        if lines and stored.decode_json(lines[-1], _JournalLine, path).is_aborted:
            lines.pop()
        self._existing_lines = iter(lines)
        self._file = path.open("ab")
        self._file.truncate(sum(map(len, lines)))
        self.length = 0
        """The number of lines added."""
        self._reward = 0.0
        self._percepts: dict[str, tuple[int, Percept]] = {}
        self._record_indexes = count()
        self._records: dict[Record, int] = {}
        self._source_indexes: dict[Record, int] = {}
        self._block = ""
        self._shown: tuple[Record, ...] = ()
        self._messages: tuple[dict[str, str], ...] = ()

    def add(self, step: Step, verdict: Verdict | None) -> None:
        line = self._encode_observation(step.observation, step.info)
        decision, action = step.decision, step.decision.action
        line.action, line.reward = get_action_text(action, step.next_info), step.reward
        line.verdict, line.is_aborted = verdict, not step.taken
        line.prompts = tuple(self._encode_prompt(call.messages) for call in decision.calls)
        line.decision = replace(
            decision,
            action=action if type(action) in (str, int) else [self._space.to_jsonable([action])],
            calls=tuple(replace(call, messages=()) for call in decision.calls),
        )
        self._write(line)
        if step.outcome is not None and step.taken:
            self._write(self._encode_observation(step.next_observation, step.next_info))
        if decision.calls:
            self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, line: _JournalLine) -> None:
        self.length, self._reward = self.length + 1, line.reward
        data = stored.encode_line(line)
        if (existing := next(self._existing_lines, None)) is None:
            self._file.write(data)
        elif existing != data and json.loads(existing) != json.loads(data):
            raise CTWMError(
                f"The steps in {self._path} were not reproduced: the environment or the memory has changed, or "
                "is not determined by its seed. Delete that file to restart this episode."
            )

    def _encode_observation(self, observation: str, info: dict[str, Any]) -> _JournalLine:
        percept, shown = info["percept"], info["memory_shown"]
        step_result = percept.reward, percept.terminated, percept.truncated
        line = self._encode_percept(strip_memory(observation, info), _replace_step_result(percept, (0.0, False, False)))
        line.step_result = None if step_result == (self._reward, False, False) else step_result
        line.pinned, block = split_memory(info["memory_context"])
        line.block, line.tokens, new_records = block, info["memory_tokens"], shown
        if self._block and block.startswith(self._block) and shown[: len(self._shown)] == self._shown:
            line.extends, line.block, new_records = True, block[len(self._block) :], shown[len(self._shown) :]
        elif (start := block.find("\n", len(HEADER) + 1)) > 0 and (
            overlap := _find_text_overlap(self._block, block[start:])
        ):
            # The oldest record is stored again, since it may be truncated, or now has the state or date that it shared.
            records = _find_record_overlap(self._shown, shown[1:])
            line.overlap, line.block = (block[:start], overlap, records), block[start + overlap :]
            new_records = shown[:1] + shown[1 + records :]
        if block:
            self._block, self._shown = block, shown
        line.shown = tuple(map(self._encode_record, new_records))
        line.written = tuple(map(self._encode_record, info["memory_written"]))
        return line

    def _encode_percept(self, observation: str, percept: Percept) -> _JournalLine:
        if (previous := self._percepts.get(observation)) and previous[1] == percept:
            return _JournalLine(previous[0])
        for fact in percept.facts:
            self._records[Record(percept.state, fact=fact)] = next(self._record_indexes)
        if self._streams and percept.cue is None and percept.facts:
            return _JournalLine(replace(percept, facts=()), streamed_facts=len(percept.facts))
        self._percepts[observation] = self.length, percept
        return _JournalLine(percept, observation)

    def _encode_record(self, record: Record) -> _StoredRecord:
        if (position := self._records.get(record)) is not None:
            return position
        index = self._records[record] = next(self._record_indexes)
        source = replace(record, excerpt=None)
        source_index = self._source_indexes.setdefault(source, self._records.get(source, index))
        return record if source_index == index else (source_index, record.excerpt)

    def _encode_prompt(self, messages: tuple[dict[str, str], ...]) -> list[_StoredMessage]:
        previous, self._messages = self._messages, messages
        return [
            None
            if message in previous[position : position + 1]
            else (message["role"], message["content"].split(self._block) if self._block else [message["content"]])
            for position, message in enumerate(messages)
        ]


def _replace_step_result(percept: Percept, step_result: _StepResult) -> Percept:
    if (percept.reward, percept.terminated, percept.truncated) == step_result:
        return percept
    return replace(percept, reward=step_result[0], terminated=step_result[1], truncated=step_result[2])


def _find_text_overlap(previous: str, current: str) -> int:
    """Return the length of the longest suffix of `previous` that is a prefix of `current`, or 0."""
    start = -1
    for _ in range(_MAX_ANCHORS):
        if (start := previous.find(current[:_ANCHOR_LENGTH], start + 1)) < 0:
            break
        if current.startswith(previous[start:]):
            return len(previous) - start
    return 0


def _find_record_overlap(previous: Sequence[Record], current: Sequence[Record]) -> int:
    """Return the length of the longest suffix of `previous` that is a prefix of `current`, in records."""
    for start, record in enumerate(previous if current else ()):
        if record == current[0] and previous[start:] == current[: len(previous) - start]:
            return len(previous) - start
    return 0


def read_journal(
    path: Path, stream: Iterator[tuple[str, Percept]] | None = None, *, with_memory: bool = True
) -> Iterator[RecordedStep]:
    """Yield each decoded step. `stream` repeats the environment's steps, and is read only for streamed sessions.

    Without it, such a step has no observation or facts, and a record of one of them has a placeholder fact.
    `with_memory=False` omits the memory's text, the records shown and the prompts, which may be long.
    """
    percepts: dict[int, tuple[str | None, Percept]] = {}
    records: list[Record] = []

    def decode_record(record: _StoredRecord) -> Record:
        if isinstance(record, int):
            return records[record]
        records.append(record if isinstance(record, Record) else replace(records[record[0]], excerpt=record[1]))
        return records[-1]

    block, reward = "", 0.0
    shown: tuple[Record, ...] = ()
    messages: tuple[dict[str, str], ...] = ()
    numbered = None if stream is None else enumerate(stream)
    for index, data in enumerate(stored.read_complete_lines(path)):
        line = stored.decode_json(data, _JournalLine, path)
        if isinstance(line.percept, int):
            observation, percept = percepts[line.percept]
        else:
            observation, percept = percepts[index] = line.observation, line.percept
            if line.streamed_facts and numbered:
                observation, percept = next(streamed for position, streamed in numbered if position == index)
            placeholders = (
                Fact(f"[fact {position + 1} of {percept.state}]") for position in range(line.streamed_facts)
            )
            records += [Record(percept.state, fact=fact) for fact in percept.facts or placeholders]
        current, written = tuple(map(decode_record, line.shown)), tuple(map(decode_record, line.written))
        percept, reward = _replace_step_result(percept, line.step_result or (reward, False, False)), line.reward
        text, decision = line.block, line.decision
        if not with_memory:
            text, current = "", ()
        elif line.extends:
            text, current = block + text, shown + current
        elif line.overlap:
            start, characters, record_count = line.overlap
            text = start + block[-characters:] + text
            current = current[:1] + shown[len(shown) - record_count :] + current[1:]
        if text:
            block, shown = text, current
        if with_memory and decision and decision.calls:
            calls = []
            for call, prompt in zip(decision.calls, line.prompts, strict=True):
                messages = tuple(
                    messages[position] if message is None else {"role": message[0], "content": block.join(message[1])}
                    for position, message in enumerate(prompt)
                )
                calls.append(replace(call, messages=messages))
            decision = replace(decision, calls=tuple(calls))
        yield RecordedStep(
            index, observation, percept, line.pinned + text, line.tokens, current, written, line.action, decision,
            line.reward, line.verdict,
        )  # fmt: skip


def read_agent_calls(path: Path) -> Iterator[Call]:
    """Yield the agent's calls, without their prompts, in the steps that a resume repeats."""
    for data in stored.read_complete_lines(path):
        line = stored.decode_json(data, _JournalLine, path)
        if line.decision and not line.is_aborted:
            yield from line.decision.calls


def read_decisions(path: Path, action_space: gym.Space[Any]) -> Iterator[Decision]:
    """Yield the journal's decisions, with each action converted to a member of `action_space`."""
    for step in read_journal(path):
        if decision := step.decision:
            action = decision.action
            if isinstance(action, list):
                action = action_space.from_jsonable(action[0])[0]
            yield replace(decision, action=action)


class LoggedCall(Struct, frozen=True):
    step: int
    """The index of the journal line during which the call occurred."""
    call: Call


def read_calls(path: Path) -> list[LoggedCall]:
    return [stored.decode_json(line, LoggedCall, path) for line in stored.read_complete_lines(path)]


class CallWriter:
    """Appends calls. After a resume it skips the repeated calls that are already stored."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.recorded = [each.call for each in read_calls(path)]
        self._unmatched_requests = Counter(call.request for call in self.recorded)
        stored.truncate_incomplete_line(path)

    def add(self, step: int, calls: Iterable[Call]) -> None:
        lines = []
        for call in calls:
            if self._unmatched_requests[call.request]:
                self._unmatched_requests[call.request] -= 1
            else:
                lines.append(stored.encode_line(LoggedCall(step, call)))
        if lines:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.writelines(lines)
