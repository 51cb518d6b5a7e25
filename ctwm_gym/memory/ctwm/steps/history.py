"""The steps so far. Each message is segmented, counted and indexed once, when it is appended."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate, islice, pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ctwm_gym.compilation import Array
from ctwm_gym.memory.ctwm.rewards import Rewards
from ctwm_gym.memory.ctwm.steps import rendering
from ctwm_gym.memory.ctwm.steps.keys import KeyIndex
from ctwm_gym.memory.ctwm.steps.parts import Part, Role, get_action_name, get_tool_name, identify_call, split_parts
from ctwm_gym.memory.ctwm.steps.requests import RequestTracker, get_task_form, is_from_user
from ctwm_gym.memory.ctwm.steps.segmentation import compact_json
from ctwm_gym.memory.ctwm.steps.step import SegmentedStep, segment_step
from ctwm_gym.memory.ctwm.steps.table import Table, make_dtype
from ctwm_gym.percept import ObservationParts
from ctwm_gym.tokens import TokenCounter, estimate_slices, estimate_tokens

type Indices = NDArray[np.int32]
NO_INDICES: Indices = np.zeros(0, np.int32)

_MAX_REQUIRED_RESULT_LENGTH = 120
"""In characters. An earlier result of an action is shown only with the latest, if that is at most this long."""
_MAX_FAILURE_COUNT = 4
_MAX_REWARD_COUNT = 6
_OPENING_COUNT = 3
_MAX_REFUSAL_LENGTH = 200
_REFUSAL_PATTERN = re.compile(
    r"[^.!\n]*(?:n['’]t\b|\b(?:not|cannot|nothing|no such|error|invalid|unknown|fail\w*|denied|locked)\b)",  # noqa: RUF001
    re.IGNORECASE,
)
"""Matches a result whose first sentence says, in English, that the action failed."""
_QUOTE_COST = 10
_NOTE_COST = 6
_SUMMARY_SAVING = 3
"""The tokens saved by naming a short command in the summary. Showing any of its result takes them back."""
_MARKER_COSTS = {Role.PROSE: 2, Role.CALL: 4, Role.RESULT: -1, Role.USER: 5, Role.REPLY: 3}
"""About how many tokens the line break, label and markers of a part add. A call's include its result's omission."""

_SEGMENT_DTYPE = make_dtype(
    "step step_start part start end cost parent correction key_start key_end intent indent",
    flags="is_copy is_repeated is_obsolete is_evicted",
)
_PART_DTYPE = make_dtype(
    "step role start end length marker_cost summary_saving header topic tool action turn",
    flags="is_superseded is_from_user is_json",
    long_integers="end_offset",
)
_ACTION_DTYPE = make_dtype("required_start required_end")
_KEY_ID_DTYPE = make_dtype("id")


class StepHistory:
    """An append-only sequence of steps, whose segments are numbered from 0 in reading order.

    Args:
        count_tokens: The function that gives each segment's `cost`.

    Attributes:
        steps: The steps. JSON values in their text are compacted.
        step_starts: The index of each step's first segment, and then the number of segments.
        segments: A row for each segment. `step` and `part` are row numbers, `start` and `end` are character offsets
            in the part's text, and `cost` is in tokens. `parent` and `correction` are segments that must be shown
            with it, or -1. Its keys are `segment_keys["id"][key_start:key_end]`. `is_copy` says that an earlier
            segment has the same text, and `is_repeated` that a later one has.
        parts: A row for each part. Its segments are `start` to `end`, and `role` is a `Role`. `end_offset` is the
            length of all parts up to and including it. `header` is the first segment of its call, or its own, and
            `topic` is the longest key there. `turn` counts the user's messages so far.
        keys: The index of words and identifiers.
    """

    def __init__(self, count_tokens: TokenCounter = estimate_tokens) -> None:
        self.count_tokens = count_tokens
        self.steps: list[SegmentedStep] = []
        self.step_starts = [0]
        self.segments = Table(_SEGMENT_DTYPE)
        self.parts = Table(_PART_DTYPE)
        self.actions = Table(_ACTION_DTYPE)
        """For each distinct action, the segments of its latest result that must accompany an earlier one."""
        self.actions.extend(1)  # Row 0 is for the parts that are no results.
        self.segment_keys = Table(_KEY_ID_DTYPE)
        self.keys = KeyIndex()
        self.total_cost = 0
        self.total_length = 0
        self.requests = RequestTracker()
        self.rewards = Rewards()
        self.rewarded_results: dict[int, float] = {}
        """The most unusual rewards, by the last part of their step."""
        self.failed_results: dict[int, int] = {}
        """For the latest actions that failed and have not succeeded since, the part that says so."""
        self.opening_segments: list[int] = []
        """The first sentences of the first observation, if no request is recognized in it."""
        self.repeat_counts: dict[int, int] = {}
        """For a step that repeats the previous outcome of its action, how often in a row that has happened."""
        self.has_task_statement = False
        """Whether the latest observation ends by stating a task."""
        self._task_statements: dict[str, int] = {}
        self._pinned: tuple[str | None, Indices] = None, NO_INDICES
        self._opening_step = 0
        self._part_starts: list[int] = []
        self.plain_parts: list[set[int]] = []
        self._latest_copies: dict[str, int] = {}
        self._tool_ids: dict[str, int] = {}
        self._action_ids: dict[tuple[str, ...], int] = {}
        self._latest_results: dict[str, int] = {}
        self._superseding_parts: dict[int, int] = {}
        self._superseded_cost = count_tokens(rendering.SUPERSEDED_NOTE)

    def append(
        self,
        action: str | None,
        observation: str,
        observation_parts: ObservationParts = (),
        reward: float = 0.0,
        is_inadmissible: bool = False,
    ) -> None:
        """Append a step.

        Args:
            action: Optional prose and then one `name({json})` line for each call, or a command. None at a reset.
            observation: The text that followed.
            observation_parts: `(speaker, call, text)` for each message of `observation`, if they are known.
            reward: The reward of the action.
            is_inadmissible: Whether the environment did not list the action, so that it counts as failed.
        """
        parts = split_parts(action, observation, observation_parts, is_chat=bool(self._tool_ids))
        step = segment_step([replace(part, text=_compact_part(part)) for part in parts], reward)
        self._part_starts.append(len(self.parts))
        self.steps.append(step)
        texts = [step.parts[segment.part].text[segment.start : segment.end] for segment in step.segments]
        self.parts.extend(len(parts), step=len(self.steps) - 1, role=[part.role for part in parts])
        self._append_segments(step, texts)
        for part_index in range(len(parts)):
            self._describe_part(step, part_index, texts)
        self.step_starts.append(len(self.segments))
        self._track_task_statement()
        if action is not None:
            self._track_outcome(len(self.parts) - 1, is_inadmissible)
            return
        indices = range(*self.step_starts[-2:])
        self._opening_step, self._pinned = len(self.steps) - 1, (None, NO_INDICES)
        sentences = (index for index in indices if _is_sentence(self.get_text(index)))
        self.segments["is_obsolete"][indices] |= not observation
        self.opening_segments = (
            [] if self.segments["intent"][indices].any() else list(islice(sentences, _OPENING_COUNT))
        )

    def get_tables(self) -> tuple[Array, Array, Array, Array]:
        """Return the rows of the segments, parts and keys, and the key ids, as compiled functions take them."""
        return self.segments.rows, self.parts.rows, self.keys.table.rows, self.segment_keys["id"]

    def evict_step(self, step_index: int) -> None:
        """Exclude a step from all later selections."""
        self.segments["is_evicted"][slice(*self.step_starts[step_index : step_index + 2])] = True

    def find_pinned_segments(self, pinned: str | None) -> Indices:
        """Return the segments of the episode's first observation that the `pinned` text contains."""
        if pinned != self._pinned[0]:
            texts = {
                index: self.get_text(index).strip()
                for index in range(*self.step_starts[self._opening_step : self._opening_step + 2])
            }
            indices = [index for index, text in texts.items() if pinned and _is_sentence(text) and text in pinned]
            self._pinned = pinned, np.array(indices, np.int32)
        return self._pinned[1]

    def get_text(self, index: int) -> str:
        """Return the text of a segment."""
        step_index = bisect_right(self.step_starts, index) - 1
        return self.steps[step_index].get_text(index - self.step_starts[step_index])

    def get_keys(self, start: int, end: int) -> Indices:
        """Return the key ids of the segments from `start` to `end`, with repeats."""
        if start == end:
            return np.zeros(0, np.int32)
        return self.segment_keys["id"][self.segments["key_start"][start] : self.segments["key_end"][end - 1]]

    def get_observation_indices(self) -> Indices:
        """Return the segments of the latest observation, which the agent sees without a memory."""
        start = self.step_starts[-2]
        roles = self.parts["role"][self.segments["part"][start:]]
        return (start + np.flatnonzero(roles > Role.CALL)).astype(np.int32)

    def render_steps(
        self,
        indices: Iterable[int] | Indices,
        *,
        is_last_current: bool = True,
        marks_superseded: bool = True,
        notes: Mapping[int, str] = {},
    ) -> dict[int, str]:
        """Return the transcript of each step that has a segment in `indices`, by step index and in order.

        Any set of segments is rendered faithfully. The calls and the starts of the JSON objects that they belong to
        are added, omissions are marked, and so is a result whose action was repeated with another outcome.

        Args:
            indices: The segments to show, in any order.
            is_last_current: Whether the reader sees the latest observation elsewhere, so that it is not marked as
                omitted.
            marks_superseded: Pass False only if `indices` has all the steps.
            notes: For some step indices, a text to put in brackets after the action.
        """
        shown = self.add_parents(indices)
        step_indices = self.segments["step"][shown]
        bounds = [0, *(np.flatnonzero(np.diff(step_indices)) + 1).tolist(), len(shown)] if len(shown) else [0]
        # Each segment's index within its step.
        shown_list, texts = (shown - self.segments["step_start"][shown]).tolist(), {}
        for start, end in pairwise(bounds):
            step_index = int(step_indices[start])
            step, first_part = self.steps[step_index], self._part_starts[step_index]
            superseded_parts = [
                part_index
                for part_index in range(len(step.parts))
                if marks_superseded
                and first_part + part_index in self._superseding_parts
                and not self._is_latest_shown(first_part + part_index, shown)
            ]
            texts[step_index] = rendering.render_step(
                step,
                shown_list[start:end],
                superseded_parts=superseded_parts,
                note=notes.get(step_index, ""),
                is_current=is_last_current and step_index == len(self.steps) - 1,
                plain_parts=self.plain_parts[step_index],
            )
        return texts

    def render(self, indices: Iterable[int] | Indices, *, is_last_current: bool = True) -> str:
        """Return the transcripts of `render_steps` as one text."""
        return "\n".join(self.render_steps(indices, is_last_current=is_last_current).values())

    def add_parents(self, indices: Iterable[int] | Indices) -> Indices:
        """Return `indices` with the calls and the starts of objects that they belong to, sorted."""
        is_included = np.zeros(len(self.segments) + 1, np.bool_)
        is_included[-1] = True  # The parent of a segment that has none.
        added = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int32)
        while len(added):
            is_included[added] = True
            parents = self.segments["parent"][added]
            added = parents[~is_included[parents]]
        return np.flatnonzero(is_included[:-1]).astype(np.int32)

    def split_lone_commands(self, indices: Indices) -> tuple[Indices, list[int]]:
        """Return `indices` without the earlier short commands whose results they lack, and those commands' steps."""
        steps = self.segments["step"][indices]
        is_lone = self.parts["summary_saving"][self.segments["part"][indices]] > 0
        is_lone &= (np.bincount(steps).take(steps) == 1) & (steps < len(self.steps) - 1)
        return indices[~is_lone], steps[is_lone].tolist()

    def _is_latest_shown(self, part: int, shown: Indices) -> bool:
        """Return whether the result that superseded `part` is still the latest, and is wholly in `shown`."""
        latest = self._superseding_parts[part]
        if latest < 0 or latest in self._superseding_parts:
            return False
        start, end = self.parts["start"][latest], self.parts["end"][latest]
        return bool(shown.searchsorted(end) - shown.searchsorted(start) == end - start)

    def _append_segments(self, step: SegmentedStep, texts: list[str]) -> None:
        """Count and index the segments of the latest step, whose `texts` are given."""
        offset, step_index = len(self.segments), len(self.steps) - 1
        costs = self._compute_costs(step, texts)
        part_indices, starts, ends, parents = np.array(
            [(segment.part, segment.start, segment.end, segment.parent) for segment in step.segments], np.int32
        ).T
        copies = np.array([self._replace_copy(text, index) for index, text in enumerate(texts, offset)])
        self.segments.extend(
            len(texts), step=step_index, step_start=offset, part=part_indices + self._part_starts[-1], cost=costs,
            start=starts, end=ends, parent=parents + offset * (parents >= 0), correction=-1, is_copy=copies >= 0,
            indent=[len(text) - len(text.lstrip(" \t0123456789→:-")) for text in texts],
        )  # fmt: skip
        key_ids = self.keys.add_step(texts, self.segments.rows, self.parts.rows, offset, len(self.segment_keys))
        self.segment_keys.extend(len(key_ids), id=key_ids)
        self.segments["is_repeated"][copies[copies >= 0]] = True
        self.total_cost += sum(costs)

    def _compute_costs(self, step: SegmentedStep, texts: list[str]) -> list[int]:
        """Return the tokens of each segment as it is rendered, and record the parts that need no quoting."""
        if self.count_tokens is estimate_tokens:
            costs = estimate_slices("".join(texts), list(accumulate(map(len, texts))))
        else:
            costs = [self.count_tokens(text.rstrip(" ") or rendering.EMPTY_TEXT) for text in texts]
        self.plain_parts.append(set())
        for part_index, part in enumerate(step.parts):
            indices = range(*step.part_starts[part_index : part_index + 2])
            if part.role == Role.PROSE:  # Each of its lines has a prefix.
                for index in indices:
                    costs[index] += texts[index].count("\n")
            if rendering.has_marker(part.text, part.role):
                for index in indices:
                    costs[index] += _QUOTE_COST * rendering.has_marker(texts[index], part.role)
            else:
                self.plain_parts[-1].add(part_index)
        return [cost or 1 for cost in costs]

    def _describe_part(self, step: SegmentedStep, part_index: int, texts: list[str]) -> None:
        """Fill in the row of a part of the latest step, and track the requests and results in it."""
        part, row = step.parts[part_index], self._part_starts[-1] + part_index
        offset = self.step_starts[-1]
        start, end = offset + step.part_starts[part_index], offset + step.part_starts[part_index + 1]
        is_user_message = is_from_user(part, bool(self._tool_ids))
        if is_user_message:
            key_lists = [self.get_keys(index, index + 1).tolist() for index in range(start, end)]
            self.requests.add_message(start, texts[start - offset : end - offset], key_lists, self.segments)
        header_part = part.calls[-1] if part.calls else part_index
        header = offset + step.part_starts[header_part]
        header_keys = self.get_keys(header, header + 1)
        tool_name = get_tool_name(step.parts[header_part].text)
        has_note = len(part.calls) > 1 or (part.role == Role.CALL and step.reward != 0)
        action = step.parts[0]
        is_command = (
            action.role == Role.CALL and not (step.reward or tool_name) and get_action_name(action.text) == action.text
        )
        self.total_length += len(part.text)
        fields = self.parts.rows[row]
        fields["start"], fields["end"], fields["header"] = start, end, header
        fields["length"], fields["end_offset"] = len(part.text), self.total_length
        fields["marker_cost"] = _MARKER_COSTS[part.role] + _NOTE_COST * has_note
        fields["summary_saving"] = _SUMMARY_SAVING * is_command * (1 if part.role == Role.CALL else -1)
        fields["turn"], fields["is_from_user"] = self.requests.message_count, is_user_message
        fields["is_json"] = part.text.startswith(("{", "["))
        fields["topic"] = header_keys[self.keys.table["length"][header_keys].argmax()] if len(header_keys) else -1
        fields["tool"] = self._tool_ids.setdefault(tool_name, len(self._tool_ids)) if tool_name else -1
        if part.calls:
            self._supersede_results(row, tuple(identify_call(step.parts[index].text) for index in part.calls))

    def _replace_copy(self, text: str, index: int) -> int:
        """Record segment `index` as the latest with `text`, and return the previous one, or -1."""
        previous = self._latest_copies.get(text, -1)
        self._latest_copies[text] = index
        return previous

    def _supersede_results(self, row: int, calls: tuple[str, ...]) -> None:
        """Record part `row` as the latest result of `calls`."""
        parts = self.parts
        action = self._action_ids.setdefault(calls, len(self.actions))
        self.actions.extend(int(action == len(self.actions)))
        parts["action"][row] = action
        is_short = parts["length"][row] <= _MAX_REQUIRED_RESULT_LENGTH
        self.actions["required_start"][action] = parts["start"][row]
        self.actions["required_end"][action] = parts["end" if is_short else "start"][row]
        for call in calls:
            previous = self._latest_results.get(call, row)
            self._latest_results[call] = row
            if previous != row:
                parts["marker_cost"][previous] += self._superseded_cost * (not parts["is_superseded"][previous])
                parts["is_superseded"][previous] = True
                self._superseding_parts[previous] = row if parts["action"][previous] == action else -1
                previous_step = parts["step"][previous]
                if self.steps[previous_step] == self.steps[-1] and previous_step < len(self.steps) - 1:
                    self.segments["is_obsolete"][slice(*self.step_starts[previous_step : previous_step + 2])] = True
                    self.repeat_counts[len(self.steps) - 1] = self.repeat_counts.pop(previous_step, 1) + 1

    def _track_outcome(self, row: int, is_inadmissible: bool) -> None:
        """Record whether the latest step failed or had an unusual reward. `row` is its last part."""
        step = self.steps[-1]
        result = step.parts[-1]
        if result.calls:
            action = int(self.parts["action"][row])
            self.failed_results.pop(action, None)
            if is_inadmissible or (len(result.text) <= _MAX_REFUSAL_LENGTH and _REFUSAL_PATTERN.match(result.text)):
                self.failed_results[action] = row
                if len(self.failed_results) > _MAX_FAILURE_COUNT:
                    del self.failed_results[next(iter(self.failed_results))]
        self.rewards.add(step.reward)
        if step.reward:
            rewarded = self.rewarded_results
            rewarded[row] = step.reward
            if len(rewarded) > _MAX_REWARD_COUNT:
                del rewarded[min(rewarded, key=lambda other: self.rewards.get_z_score(rewarded[other]))]

    def _track_task_statement(self) -> None:
        """Make an earlier statement of the task obsolete if the latest observation ends with one in the same form."""
        index = len(self.segments) - 1
        form = None if self._tool_ids else get_task_form(self.get_text(index))
        self.has_task_statement = form is not None
        if form is not None:
            if (previous := self._task_statements.get(form)) is not None:
                self.segments["is_obsolete"][previous] = True
            self._task_statements[form] = index


def _is_sentence(text: str) -> bool:
    """Return whether a text is mostly letters, and is more than a greeting."""
    letter_count = sum(map(str.isalpha, text))
    return 2 * letter_count > len(text) and (letter_count > 8 or not text.isascii())


def _compact_part(part: Part) -> str:
    if part.role != Role.CALL:
        return compact_json(part.text)
    name = get_tool_name(part.text)
    return f"{name}({compact_json(part.text[len(name) + 1 : -1])})" if name else part.text
