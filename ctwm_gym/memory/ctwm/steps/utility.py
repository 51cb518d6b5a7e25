"""The utility of showing a segment: the predicted needs of the next action, and what a reader needs besides.

The unit is the probability that an action needs the segment.
"""

from collections import Counter

import numpy as np
from msgspec import Struct

from ctwm_gym.compilation import Array, compile_function
from ctwm_gym.memory.ctwm.steps.features import FeatureExtractor, Floats
from ctwm_gym.memory.ctwm.steps.history import Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.key_scanner import DIGITS, FAILURE_WORD, SPECIFIC_SHAPES
from ctwm_gym.memory.ctwm.steps.keys import CALL, PROSE, RESULT, is_visible
from ctwm_gym.memory.ctwm.steps.model import NeedModel, load_default_model
from ctwm_gym.memory.ctwm.steps.parts import Role

_PASSAGE_WEIGHT = 1.5
_DEFINITION_WEIGHT = 2.0
"""Of a needed id's utility, for the JSON object that introduced it. Unlike a list of ids, that describes it."""
_RECENCY_UTILITY = 0.00005
"""For each token of the latest step. It falls with age, so that spare budget goes to the latest steps."""
_GIST_UTILITY, _GIST_LENGTH = 0.0007, 200
"""For each token of about the first characters of a recent part, and the last of a result. It decays quickly."""
_USER_UTILITY, _USER_LENGTH = 0.0002, 600
"""For each token of about the first characters of a user's message. The first and latest messages get the most."""
_REPEAT_WEIGHT = 0.1
"""Of these three utilities, for a segment whose text occurs again later."""
_LAST_CALL_UTILITY = 1.0
_PROPOSAL_UTILITY = 0.3
"""Of the message that the user is answering. It is spread over at least `_MIN_PROPOSAL_TOKENS` tokens."""
_MIN_PROPOSAL_TOKENS = 100
_ERROR_UTILITY = 0.1
"""Of the only line of a result that reports an error."""
_CODE_UTILITY = 0.1
"""The minimum for the only new identifier of an observation, if it has digits. It decays slowly."""
_MAX_CODE_AGE = 100
_FAILURE_UTILITY = 0.1
"""Of a failed action, so that it is not tried again. It decays slowly with steps, and quickly after much text."""
_FAILURE_TEXT_LENGTH = 20_000
_REWARD_UTILITY = 0.1
"""For each standard deviation from the mean reward."""
_OPENING_UTILITY = 0.03
_RELATED_UTILITY = 0.03
"""Of the only older segment that shares a key with the observation. It grows with the square of their number."""
_MAX_RELATED_UTILITY = 0.2
_SHORT_OBSERVATION_LENGTH = 500
"""In characters. A longer observation shares keys with many segments by chance."""
_SUBJECT_UTILITY = 5.0
"""Of the latest mention of the first thing that a task in the observation names."""
_MAX_SUBJECT_COUNT = 4
_MENTION_COUNT = 3


class Utilities(Struct):
    """The utility of some segments. That of a set is the sum over its segments and over its distinct keys.

    Attributes:
        indices: The segments, sorted.
        segment_values: For each segment, its utility apart from its keys.
        totals: For each segment, its utility if no other is shown: that and the utility of its keys.
        keys: The ids of the keys in the segments.
        key_values: For each key, the probability that it is needed.
    """

    indices: Indices
    segment_values: Floats
    totals: Floats
    keys: Indices
    key_values: Floats


def compute_utilities(
    history: StepHistory, indices: Indices, *, long_horizon: bool = False, model: NeedModel | None = None
) -> Utilities:
    """Return CTWM's utilities at the latest step of `history`.

    Args:
        history: The steps so far.
        indices: The sorted segments to score.
        long_horizon: Whether to predict the needs of the next eight actions, and not only of the next. Keys in the
            latest observation then keep their utility.
        model: The predictor. By default, the one that ships with the package.
    """
    model = model or load_default_model()
    extractor = FeatureExtractor(history, indices)
    probabilities = model.segments.predict_probabilities(extractor.segment_features)
    key_probabilities = model.keys.predict_probabilities(extractor.compute_key_features(probabilities[:, 2]))
    tables, key_values = history.get_tables(), np.empty(len(history.keys.table), np.float32)
    # Only these elements are read.
    key_values[extractor.keys] = _combine_horizons(key_probabilities, long_horizon)
    _adjust_key_values(tables, extractor.keys, long_horizon, key_values)

    values = _PASSAGE_WEIGHT * _combine_horizons(probabilities, long_horizon)
    _add_reader_utility(tables, indices, values)
    if history.has_task_statement:
        _add_subject_utility(tables, indices, values)
    _add_landmark_utility(history, indices, values)
    observation, totals = history.steps[-1].parts[-1], np.empty_like(values)
    is_short_result = observation.role != Role.USER and len(observation.text) <= _SHORT_OBSERVATION_LENGTH
    _add_key_utility(tables, indices, key_values, is_short_result, values, totals)
    return Utilities(indices, values, totals, extractor.keys, key_values.take(extractor.keys))


def _combine_horizons(probabilities: Floats, long_horizon: bool) -> Floats:
    """Later actions' needs count for the next action too, since the model predicts what is needed better than when."""
    return np.asarray(probabilities[:, int(long_horizon)] + probabilities[:, 1])


@compile_function
def _adjust_key_values(tables: tuple[Array, ...], key_ids: Array, long_horizon: bool, key_values: Array) -> None:
    """Raise the value of a code that came with few other identifiers, and remove that of a key on the screen."""
    segments, parts, keys, _ = tables
    for key_id in key_ids:
        key = keys[key_id]
        if is_visible(key, parts[-1].step) and not long_horizon:
            key_values[key_id] = 0
        elif key.shape & DIGITS and key.first_channel >= RESULT:
            age = min(parts[-1].step - segments[key.last_segment].step, _MAX_CODE_AGE)
            key_values[key_id] = max(key_values[key_id], _CODE_UTILITY / (max(key.peer_count, 1) * np.sqrt(1 + age)))


@compile_function
def _add_reader_utility(tables: tuple[Array, ...], indices: Array, values: Array) -> None:
    """Add the utility of what a log cannot label, since an action depends on it without copying from it."""
    segments, parts, _, _ = tables
    latest, proposal_cost = parts[-1], 0
    for index in indices:
        segment = segments[index]
        proposal_cost += segment.cost * (segment.step == latest.step and parts[segment.part].role == PROSE)
    for position, index in enumerate(indices):
        segment, part = segments[index], parts[segments[index].part]
        recency = 1 / (1 + latest.step - part.step)
        edge_offset = min(segment.start, part.length - segment.end) if part.role == RESULT else segment.start
        token_value = _RECENCY_UTILITY * recency + _GIST_UTILITY * (recency / (1 + edge_offset / _GIST_LENGTH)) ** 2
        if part.is_from_user:
            turn_distance = max(min(part.turn, latest.turn + 1 - part.turn), 1)
            token_value += _USER_UTILITY / ((1 + segment.start / _USER_LENGTH) * np.sqrt(turn_distance))
        values[position] += segment.cost * token_value * (_REPEAT_WEIGHT if segment.is_repeated else 1)
        # The observation does not say which call produced it, or which proposal the user is answering.
        if part.step == latest.step and part.role == CALL and index == part.start:
            values[position] += _LAST_CALL_UTILITY
        if part.step == latest.step and part.role == PROSE and latest.is_from_user:
            values[position] += _PROPOSAL_UTILITY * segment.cost / max(proposal_cost, _MIN_PROPOSAL_TOKENS)


@compile_function
def _add_key_utility(
    tables: tuple[Array, ...], indices: Array, key_values: Array, is_short_result: bool, values: Array, totals: Array
) -> None:
    """Favour a segment that introduced an id, reports an error or shares rare keys with a short result.

    `totals` receives each value with those of the segment's keys.
    """
    segments, parts, keys, key_ids = tables
    step = parts[-1].step
    is_error, error_counts = np.zeros(len(indices), np.bool_), np.zeros(len(parts), np.int32)
    for position, index in enumerate(indices):
        segment, part = segments[index], parts[segments[index].part]
        total = defined_total = overlap = 0.0
        shapes = 0
        for offset in range(segment.key_start, segment.key_end):
            key, value = keys[key_ids[offset]], key_values[key_ids[offset]]
            total, shapes = total + value, shapes | key.shape
            defined_total += value * ((key.first_segment == index) & (key.shape & DIGITS != 0))
            if is_short_result and is_visible(key, step):
                overlap += max(key.segment_count - 1, 1) ** -1.5
        totals[position] = total
        values[position] += _DEFINITION_WEIGHT * defined_total * part.is_json
        values[position] += min(_RELATED_UTILITY * overlap**2, _MAX_RELATED_UTILITY) * (not segment.is_repeated)
        is_error[position] = shapes & FAILURE_WORD and part.role == RESULT and not part.is_superseded
        error_counts[segment.part] += is_error[position]
    for position, index in enumerate(indices):
        if is_error[position]:
            age, error_count = step - segments[index].step, error_counts[segments[index].part]
            values[position] += _ERROR_UTILITY / ((1 + age) * error_count**2)
        totals[position] += values[position]


@compile_function
def _add_subject_utility(tables: tuple[Array, ...], indices: Array, values: Array) -> None:
    """Favour the latest observed mentions of the things that the last segment, which states a task, names."""
    segments, parts, keys, key_ids = tables
    rank = 0
    for subject in key_ids[segments[-1].key_start : segments[-1].key_end]:
        if keys[subject].shape & SPECIFIC_SHAPES and rank < _MAX_SUBJECT_COUNT:
            rank, mention_count = rank + 1, 0
            for position in range(len(indices) - 1, -1, -1):
                segment = segments[indices[position]]
                is_eligible = mention_count < _MENTION_COUNT and parts[segment.part].role > CALL
                if is_eligible and subject in key_ids[segment.key_start : segment.key_end]:
                    mention_count += 1
                    values[position] += _SUBJECT_UTILITY / (rank * mention_count) ** 2


def _add_landmark_utility(history: StepHistory, indices: Indices, values: Floats) -> None:
    """Favour what stays relevant at any age: failed actions, unusual rewards and an opening without a request."""
    parts, step = history.parts, len(history.steps) - 1
    bonuses = []
    for row in history.failed_results.values():
        text_age = (history.total_length - parts["end_offset"][row]) / _FAILURE_TEXT_LENGTH
        decay = (1 + step - parts["step"][row]) ** 0.25 * (1 + text_age**2)
        bonuses.append((parts["start"][row], _FAILURE_UTILITY / decay))
    reward_counts: Counter[float] = Counter()
    for row, reward in reversed(history.rewarded_results.items()):
        reward_counts[reward] += 1  # Another step with the same reward adds little.
        bonuses.append(
            (parts["start"][row], _REWARD_UTILITY * history.rewards.get_z_score(reward) / reward_counts[reward] ** 2)
        )
    bonuses += [(index, _OPENING_UTILITY) for index in history.opening_segments]
    for index, bonus in bonuses:
        if (position := indices.searchsorted(index)) < len(indices) and indices[position] == index:
            values[position] += bonus
