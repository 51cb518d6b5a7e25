"""The index of a history's keys, with the statistics of their occurrences."""

from itertools import accumulate, repeat
from typing import Any

import numpy as np

from ctwm_gym.compilation import Array, compile_function, inline_function
from ctwm_gym.memory.ctwm.steps.key_scanner import IDENTIFIER_SHAPES, IN_COMPOUND, NUMBERED, hash_key, scan_keys
from ctwm_gym.memory.ctwm.steps.table import Table, make_dtype
from ctwm_gym.memory.terms import STOP_WORDS
from ctwm_gym.spans import decode_escapes

CHANNEL_NAMES = ("prose", "call", "result", "user")
"""Where a key can occur. The indices are those of `Role`, with a reply counted as the user's."""
PROSE, CALL, RESULT, USER = range(len(CHANNEL_NAMES))

_NEVER = -10_000
_FORM_LENGTH_COUNT = 32
"""A key's form is the shapes below `IN_COMPOUND`, and its length up to this."""
_STOP_WORD_IDS = dict.fromkeys(map(hash_key, STOP_WORDS), 0)
"""The dict of ids starts with these, and its values are the ids plus their number, so a stop word's id is negative."""
_KEY_DTYPE = make_dtype(
    "shape length form peer_count segment_count first_channel first_part first_segment last_segment previous_segment "
    "last_observed_segment",
    last_step=len(CHANNEL_NAMES),
    step_count=len(CHANNEL_NAMES),
)


@inline_function
def is_visible(key: Any, step: int) -> Any:
    """Return whether the observation of `step` has `key`, which is a row of `KeyIndex.table`."""
    return (key.last_step[RESULT] == step) | (key.last_step[USER] == step)


class KeyIndex:
    """The keys of one history.

    Attributes:
        table: A row for each key id. `last_step` and `step_count` have a column for each of `CHANNEL_NAMES`.
            `peer_count` is the number of identifiers that first occurred in the same part as the key, and
            `previous_segment` is its last segment before the latest step that has it.
        form_call_steps: For each `form`, the last step at which a call had a key of that form.
    """

    def __init__(self) -> None:
        self.table = Table(_KEY_DTYPE)
        self.form_call_steps = np.full(IN_COMPOUND * _FORM_LENGTH_COUNT, _NEVER, np.int32)
        self._ids_by_hash = _STOP_WORD_IDS.copy()

    def get_id(self, key: str) -> int:
        """Return the id of a key, given as lower-cased terms joined by spaces, or a negative number if it has none."""
        return self._ids_by_hash.get(hash_key(key), 0) - len(_STOP_WORD_IDS)

    def add_step(self, texts: list[str], segments: Array, parts: Array, first_segment: int, first_offset: int) -> Array:
        """Index the latest step, and set `key_start` and `key_end` of its segments.

        Args:
            texts: The text of each of its segments.
            segments: The rows of the history's segments.
            parts: The rows of the history's parts, of which `step` and `role` are read.
            first_segment: The index of its first segment.
            first_offset: The number of key ids of all earlier segments.

        Returns:
            The distinct key ids of each of its segments, concatenated.
        """
        if "\\u" in (text := " ".join(texts)):
            texts = list(map(decode_escapes, texts))
            text = " ".join(texts)
        ends = np.fromiter(accumulate([len(each) + 1 for each in texts]), np.int64)
        occurrences = scan_keys(text.replace("\\n", "  ").replace("\\t", "  ") + " ", ends)
        ids, offset, table = self._ids_by_hash, len(_STOP_WORD_IDS), self.table
        # A new hash gets the size of the dict. This runs no Python code for each occurrence.
        key_ids = np.fromiter(map(ids.setdefault, occurrences[:, 0].tolist(), map(len, repeat(ids))), np.int32) - offset
        first_new_key = len(table)
        table.extend(len(ids) - offset - first_new_key)
        starts = first_segment, first_offset, first_new_key
        count = _record_occurrences((segments, parts, table.rows, key_ids), occurrences, starts, self.form_call_steps)
        return key_ids[:count]


@compile_function
def _record_occurrences(
    tables: tuple[Array, ...], occurrences: Array, starts: tuple[int, int, int], form_call_steps: Array
) -> int:
    """Update the tables, and remove the stop words and each segment's repeats from the ids. Returns their number."""
    segments, parts, keys, key_ids = tables
    first_segment, first_offset, first_new_key = starts
    for key_id in range(first_new_key, len(keys)):
        keys[key_id].last_segment = keys[key_id].last_observed_segment = -1
        for channel in range(USER + 1):
            keys[key_id].last_step[channel] = _NEVER

    count, key_id = 0, -1
    for row in range(len(key_ids)):
        shape, length, index = occurrences[row, 1], occurrences[row, 2], first_segment + occurrences[row, 3]
        key_id, previous_id = key_ids[row], key_id
        if key_id < 0:
            continue
        key, segment = keys[key_id], segments[index]
        step, channel = segment.step, min(parts[segment.part].role, USER)
        if key.last_segment < 0:
            key.length, key.first_channel, key.first_part, key.first_segment = length, channel, segment.part, index
            key.form = (shape * _FORM_LENGTH_COUNT + min(length, _FORM_LENGTH_COUNT - 1)) % len(form_call_steps)
        if shape == NUMBERED and previous_id < 0:  # A number after a stop word, as in "the 3", names nothing.
            continue
        key.shape |= shape
        if key.last_segment == index:
            continue
        if key.last_segment < first_segment:
            key.previous_segment = key.last_segment
        if channel == CALL:
            form_call_steps[key.form] = step
        elif channel >= RESULT:
            key.last_observed_segment = index
        key.step_count[channel] += key.last_step[channel] != step
        key.last_segment, key.last_step[channel] = index, step
        key.segment_count += not segment.is_copy
        segment.key_end += 1
        key_ids[count] = key_id
        count += 1

    for index in range(first_segment, len(segments)):
        segments[index].key_start = first_offset
        segments[index].key_end = first_offset = first_offset + segments[index].key_end
    # New keys have consecutive ids within each part.
    start, identifier_count = first_new_key, 0
    for end in range(first_new_key + 1, len(keys) + 1):
        identifier_count += keys[end - 1].shape & IDENTIFIER_SHAPES != 0
        if end == len(keys) or keys[end].first_part > keys[start].first_part:
            for key_id in range(start, end):
                keys[key_id].peer_count = identifier_count
            start, identifier_count = end, 0
    return count
