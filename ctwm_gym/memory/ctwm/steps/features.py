"""Numeric features of segments and of their keys. They depend only on the steps so far, and name no tool or field.

Every feature is `log(1 + x)` of a non-negative count, age, share or flag.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctwm_gym.compilation import Array, compile_function, inline_function
from ctwm_gym.memory.ctwm.steps.history import Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.key_scanner import FAILURE_WORD, IDENTIFIER_SHAPES, SHAPE_NAMES
from ctwm_gym.memory.ctwm.steps.keys import CALL, CHANNEL_NAMES, PROSE, RESULT, USER, is_visible
from ctwm_gym.memory.ctwm.steps.parts import Role

type Floats = NDArray[np.float32]

_MAX_AGE = 100
_NEIGHBOURHOOD_RADIUS = 4
_LENGTH_UNIT = 64
"""In characters."""
_OVERLAP_NAMES = ("observation_overlap", "user_overlap", "prose_overlap", "call_overlap")
_KEY_SUM_NAMES = (*_OVERLAP_NAMES, "hidden_identifiers", "reused_keys", "mentioned_identifiers", "failure_words")
_SMOOTHED_NAMES = (*_OVERLAP_NAMES, "last_segment_share", "last_observed_segment_share")
SEGMENT_FEATURE_NAMES = (
    "length", "key_count", "indent", "segments_before", "segments_after", "is_repeated", "intent",
    *_KEY_SUM_NAMES, "last_segment_share", "last_observed_segment_share",
    *(f"nearby_{name}" for name in _SMOOTHED_NAMES),
    # The remaining features are equal for all segments of a part.
    "is_prose", "is_call", "is_from_user", "is_json", "is_tool", "is_superseded", "is_first_step", "is_latest_step",
    "is_latest_tool", "is_latest_topic", "age", "turn_age", "length_since", "part_length",
    "topic_prose_age", "topic_call_age", "topic_result_age", "topic_call_count",
    "step_count", "latest_prose_length", "latest_call_length", "latest_result_length", "latest_user_length",
    *(f"part_{name}" for name in _SMOOTHED_NAMES),
    *(f"header_{name}" for name in _OVERLAP_NAMES),
)  # fmt: skip
KEY_FEATURE_NAMES = (
    "max_segment_probability", "mean_segment_probability", "is_visible", "length", "segment_count", "age",
    "first_part_length", "peer_count", "length_since_last_seen", "is_from_prose", "is_from_call", "is_from_user",
    *(f"{name}_age" for name in CHANNEL_NAMES), *(f"{name}_count" for name in CHANNEL_NAMES),
    "form_call_age", "has_user_message", "step_count", "has_tools", *SHAPE_NAMES,
)  # fmt: skip

_SEGMENT_DTYPE, _KEY_DTYPE = (
    np.dtype([(name, np.float32) for name in names]) for names in (SEGMENT_FEATURE_NAMES, KEY_FEATURE_NAMES)
)
_SMOOTHED_COLUMNS = tuple(map(SEGMENT_FEATURE_NAMES.index, _SMOOTHED_NAMES))
_SUM_COLUMN, _NEARBY_COLUMN, _MEAN_COLUMN, _HEADER_COLUMN = (
    SEGMENT_FEATURE_NAMES.index(prefix + _OVERLAP_NAMES[0]) for prefix in ("", "nearby_", "part_", "header_")
)
_PART_COLUMN = SEGMENT_FEATURE_NAMES.index("is_prose")
_AGE_COLUMN, _COUNT_COLUMN, _SHAPE_COLUMN = map(KEY_FEATURE_NAMES.index, ("prose_age", "prose_count", SHAPE_NAMES[0]))
_SUM_COUNT, _OVERLAP_COUNT, _CHANNEL_COUNT = map(len, (_KEY_SUM_NAMES, _OVERLAP_NAMES, CHANNEL_NAMES))


def compute_features(history: StepHistory, indices: Indices) -> Floats:
    """Return a row for each of the sorted segments `indices`, with a column for each of `SEGMENT_FEATURE_NAMES`."""
    return FeatureExtractor(history, indices).segment_features


class FeatureExtractor:
    """Computes the features of some sorted segments, and of the keys in them, at the latest step of a history.

    Attributes:
        segment_features: A row for each segment, with a column for each of `SEGMENT_FEATURE_NAMES`.
        keys: The distinct key ids in the segments and in their calls.
    """

    def __init__(self, history: StepHistory, indices: Indices) -> None:
        self._history, self._indices, self._tables = history, indices, history.get_tables()
        self._latest_lengths = np.zeros(len(CHANNEL_NAMES))
        for part in history.steps[-1].parts:
            self._latest_lengths[min(part.role, USER)] += len(part.text) / _LENGTH_UNIT
        keys, self._positions = np.empty((2, len(history.keys.table)), np.int32)
        self.keys = keys[: _gather_keys(self._tables, indices, keys, self._positions)]
        key_terms = np.empty((len(self.keys), _SUM_COUNT), np.float32)
        _compute_key_terms(self._tables, self.keys, key_terms)
        matrix = np.zeros((len(indices), len(SEGMENT_FEATURE_NAMES)), np.float32)
        rows = matrix.reshape(-1).view(_SEGMENT_DTYPE)
        _fill_segment_features(self._tables, indices, self._positions, key_terms, matrix, rows)
        _fill_part_features(self._tables, indices, self._positions, key_terms, self._latest_lengths, matrix, rows)
        self.segment_features = _take_logarithms(matrix)

    def compute_key_features(self, segment_probabilities: Floats) -> Floats:
        """Return a row for each of `keys`, given for each segment the probability that it holds a needed key."""
        last_part = self._history.parts.rows[-1]
        matrix = np.zeros((len(self.keys), len(KEY_FEATURE_NAMES)), np.float32)
        rows = matrix.reshape(-1).view(_KEY_DTYPE)
        rows["has_user_message"] = self._latest_lengths[USER] > 0
        rows["has_tools"] = last_part["tool"] >= 0 or last_part["role"] == Role.USER
        _add_probabilities(self._tables, self._indices, self._positions, segment_probabilities.copy(), rows)
        _fill_key_features(self._tables, self.keys, self._history.keys.form_call_steps, matrix, rows)
        return _take_logarithms(matrix)


def _take_logarithms(matrix: Floats) -> Floats:
    matrix += 1  # `np.log1p` is several times as slow.
    return np.log(matrix, out=matrix)


@inline_function
def _get_age(key: Any, channel: int, step: int) -> Any:
    return np.float32(min(step - key.last_step[channel], _MAX_AGE))


@compile_function
def _gather_keys(tables: tuple[Array, ...], indices: Array, distinct_keys: Array, positions: Array) -> int:
    """Fill `distinct_keys`, and set `positions` to each one's position there. Returns their number.

    The two arrays are a sparse set, which needs no initialization, so the cost does not grow with the history.
    """
    segments, parts, _, key_ids = tables
    count, previous_part = 0, -1
    for index in indices:
        part = segments[index].part
        for current in (index, parts[part].header):
            for offset in range(segments[current].key_start, segments[current].key_end):
                key_id = key_ids[offset]
                if not (0 <= positions[key_id] < count and distinct_keys[positions[key_id]] == key_id):
                    distinct_keys[count], positions[key_id] = key_id, count
                    count += 1
            if part == previous_part:
                break
        previous_part = part
    return count


@compile_function
def _compute_key_terms(tables: tuple[Array, ...], distinct_keys: Array, terms: Array) -> None:
    """Fill in what each key adds to `_KEY_SUM_NAMES`. Rare keys and recent mentions weigh more."""
    _, parts, keys, _ = tables
    step = parts[-1].step
    for row, key_id in enumerate(distinct_keys):
        key = keys[key_id]
        rarity, is_observed = 3 / np.sqrt(np.float32(max(key.segment_count, 1))), key.first_channel >= RESULT
        is_hidden = is_observed & ~is_visible(key, step)
        is_hidden_identifier = is_hidden & (key.shape & IDENTIFIER_SHAPES != 0)
        prose_recency, call_recency = 1 / (1 + _get_age(key, PROSE, step)), 1 / (1 + _get_age(key, CALL, step))
        terms[row, 0] = rarity * is_visible(key, step)
        terms[row, 1] = rarity * 3 / (3 + _get_age(key, USER, step)) * (key.step_count[USER] > 0)
        terms[row, 2] = rarity * prose_recency**2
        terms[row, 3] = rarity * call_recency**2
        terms[row, 4] = is_hidden_identifier
        terms[row, 5] = is_hidden * key.step_count[CALL] * call_recency
        terms[row, 6] = is_hidden_identifier * 4 * prose_recency
        terms[row, 7] = key.shape & FAILURE_WORD != 0


@compile_function
def _fill_segment_features(
    tables: tuple[Array, ...], indices: Array, positions: Array, key_terms: Array, matrix: Array, rows: Array
) -> None:
    """Fill in the features that depend on one segment. `matrix` and `rows` are views of the same output."""
    segments, parts, keys, key_ids = tables
    for position, index in enumerate(indices):
        segment, row = segments[index], rows[position]
        row.length, row.key_count = (segment.end - segment.start) / 16, segment.key_end - segment.key_start
        row.indent, row.is_repeated, row.intent = segment.indent, segment.is_repeated, segment.intent
        row.segments_before, row.segments_after = index - parts[segment.part].start, parts[segment.part].end - index - 1
        last_count = last_observed_count = 0
        for offset in range(segment.key_start, segment.key_end):
            key_id = key_ids[offset]
            last_count += keys[key_id].last_segment == index
            last_observed_count += keys[key_id].last_observed_segment == index
            key_position = np.uint32(positions[key_id])
            for column in range(_SUM_COUNT):
                matrix[position, _SUM_COLUMN + column] += key_terms[key_position, column]
        row.last_segment_share = 4 * last_count / (row.key_count + 1)
        row.last_observed_segment_share = 4 * last_observed_count / (row.key_count + 1)


@compile_function
def _fill_part_features(
    tables: tuple[Array, ...],
    indices: Array,
    positions: Array,
    key_terms: Array,
    latest_lengths: Array,
    matrix: Array,
    rows: Array,
) -> None:
    """Fill in the features of each segment's part, and the means over its neighbours in `indices` within that part."""
    segments, parts, keys, key_ids = tables
    latest, start = parts[-1], 0
    while start < len(indices):
        part, row, end = parts[segments[indices[start]].part], rows[start], start + 1
        while end < len(indices) and indices[end] < part.end:
            end += 1
        row.is_prose, row.is_call, row.is_from_user = part.role == PROSE, part.role == CALL, part.is_from_user
        row.is_json, row.is_tool, row.is_superseded = part.is_json, part.tool >= 0, part.is_superseded
        row.is_first_step, row.is_latest_step = part.step == 0, part.step == latest.step
        row.is_latest_tool, row.is_latest_topic = part.tool == latest.tool, part.topic == latest.topic
        row.age, row.turn_age, row.step_count = latest.step - part.step, latest.turn - part.turn, latest.step
        row.length_since, row.part_length = (
            (latest.end_offset - part.end_offset) / _LENGTH_UNIT,
            part.length / _LENGTH_UNIT,
        )
        row.topic_prose_age = row.topic_call_age = row.topic_result_age = _MAX_AGE
        if part.topic >= 0:
            topic = keys[part.topic]
            row.topic_prose_age = _get_age(topic, PROSE, latest.step)
            row.topic_call_age, row.topic_call_count = _get_age(topic, CALL, latest.step), topic.step_count[CALL]
            row.topic_result_age = _get_age(topic, RESULT, latest.step)
        row.latest_prose_length, row.latest_call_length = latest_lengths[PROSE], latest_lengths[CALL]
        row.latest_result_length, row.latest_user_length = latest_lengths[RESULT], latest_lengths[USER]
        for offset in range(segments[part.header].key_start, segments[part.header].key_end):
            for column in range(_OVERLAP_COUNT):
                matrix[start, _HEADER_COLUMN + column] += key_terms[positions[key_ids[offset]], column]
        for shift, column in enumerate(_SMOOTHED_COLUMNS):
            # The sums of the values before each end of a sliding window.
            low, high, low_sum, high_sum = start, start, 0.0, 0.0
            for position in range(start, end):
                while high < min(position + _NEIGHBOURHOOD_RADIUS + 1, end):
                    high, high_sum = high + 1, high_sum + matrix[high, column]
                if low < position - _NEIGHBOURHOOD_RADIUS:
                    low, low_sum = low + 1, low_sum + matrix[low, column]
                matrix[position, _NEARBY_COLUMN + shift] = 2 * (high_sum - low_sum) / (high - low)
            matrix[start, _MEAN_COLUMN + shift] = 2 * high_sum / (end - start)
        for position in range(start + 1, end):
            for column in range(_PART_COLUMN, _HEADER_COLUMN + _OVERLAP_COUNT):
                matrix[position, column] = matrix[start, column]
        start = end


@compile_function
def _add_probabilities(
    tables: tuple[Array, ...], indices: Array, positions: Array, probabilities: Array, rows: Array
) -> None:
    segments, _, _, key_ids = tables
    for position, index in enumerate(indices):
        for offset in range(segments[index].key_start, segments[index].key_end):
            row = rows[positions[key_ids[offset]]]
            row.max_segment_probability = max(row.max_segment_probability, 1000 * probabilities[position])
            row.mean_segment_probability += 1000 * probabilities[position]


@compile_function
def _fill_key_features(
    tables: tuple[Array, ...], distinct_keys: Array, form_call_steps: Array, matrix: Array, rows: Array
) -> None:
    segments, parts, keys, _ = tables
    step = parts[-1].step
    for position, key_id in enumerate(distinct_keys):
        key, row = keys[key_id], rows[position]
        last_part = parts[segments[key.last_segment].part]
        row.is_visible, row.length, row.segment_count = is_visible(key, step), key.length / 4, max(key.segment_count, 1)
        row.mean_segment_probability /= row.segment_count
        row.age, row.peer_count, row.step_count = step - parts[key.first_part].step, key.peer_count, step
        row.first_part_length = parts[key.first_part].length / _LENGTH_UNIT
        row.length_since_last_seen = (parts[-1].end_offset - last_part.end_offset + last_part.length) / _LENGTH_UNIT
        row.is_from_prose, row.is_from_call = key.first_channel == PROSE, key.first_channel == CALL
        row.is_from_user = key.first_channel == USER
        row.form_call_age = min(step - form_call_steps[key.form], _MAX_AGE)
        for channel in range(_CHANNEL_COUNT):
            matrix[position, _AGE_COLUMN + channel] = _get_age(key, channel, step)
            matrix[position, _COUNT_COLUMN + channel] = key.step_count[channel]
        for bit in range(matrix.shape[1] - _SHAPE_COLUMN):
            matrix[position, _SHAPE_COLUMN + bit] = key.shape >> bit & 1
