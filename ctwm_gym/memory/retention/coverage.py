"""Features of what a candidate adds to the other candidates. Evicting one of several copies of a key loses nothing.

A key is a word, identifier or path. Only those that first occurred in an observation count.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctwm_gym.compilation import compile_function
from ctwm_gym.memory.ctwm.steps.history import Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.key_scanner import IDENTIFIER_SHAPES, SHAPE_NAMES
from ctwm_gym.memory.ctwm.steps.keys import CALL, CHANNEL_NAMES, RESULT, USER
from ctwm_gym.memory.ctwm.steps.utility import Utilities

_SHAPES = ("is_path", "is_camel_case", "has_separator", "is_uppercase", "has_digits")
_GROUP_NAMES = (
    "ctwm_keys", "keys", "identifiers", "frequent_identifiers", "isolated_identifiers", "called_keys",
    "called_compounds", *(f"recent_{name}_identifiers" for name in CHANNEL_NAMES), "called_identifiers",
    "user_identifiers", *(f"{name}_keys" for name in _SHAPES),
)  # fmt: skip
COVERAGE_FEATURE_NAMES = (
    *(f"{kind}_{name}" for kind in ("share_of", "cheapest_for") for name in _GROUP_NAMES),
    "part_ctwm_keys", "part_candidates", "adjacent_candidates",
)  # fmt: skip
"""For each group, a weighted count of a segment's keys: `share_of` divides each key among the candidates that have
it, and `cheapest_for` gives it to the one with the fewest tokens. The last three describe the candidates from the same
message, which share the cost of its call and of omission markers."""
_WEIGHT_SCALE = 255
_CTWM_KEY_SCALE = 2
_FEATURE_GAIN = 8
"""Sums are multiplied by this, so that `log(1 + x)` separates small ones."""


def compute_key_weights(history: StepHistory, utilities: Utilities) -> NDArray[np.uint8]:
    """Return each key's weight in each group at the latest step, from 0 to `_WEIGHT_SCALE`."""
    table = history.keys.table
    shapes, counts = table["shape"], table["step_count"]
    recency = 2 / (1 + len(history.steps) - table["last_step"])
    is_identifier = shapes & IDENTIFIER_SHAPES != 0
    has_shape = {name: (shapes >> SHAPE_NAMES.index(name)) & 1 for name in (*_SHAPES, "is_compound")}
    weights = np.column_stack(
        [
            np.minimum(np.bincount(utilities.keys, _CTWM_KEY_SCALE * utilities.key_values, len(table)), 1),
            np.ones(len(table)),
            is_identifier,
            is_identifier * (1 - 1 / np.sqrt(np.maximum(table["segment_count"], 1))),
            is_identifier / np.sqrt(np.maximum(table["peer_count"], 1)),
            recency[:, CALL],
            has_shape["is_compound"] * recency[:, CALL],
            is_identifier[:, None] * recency,
            is_identifier * counts[:, CALL] / (counts[:, CALL] + 2),
            is_identifier * (counts[:, USER] > 0),
            *(has_shape[name] * (is_identifier | has_shape["is_compound"]) for name in _SHAPES),
        ]
    )
    is_observed = table["first_channel"] >= RESULT
    return np.ascontiguousarray(weights * (_WEIGHT_SCALE * is_observed[:, None]), np.uint8)


def compute_coverage(history: StepHistory, indices: Indices, key_weights: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return a row for each of the segments `indices`, with the sums that `COVERAGE_FEATURE_NAMES` describes."""
    segments = history.segments
    starts, ends, key_ids = segments["key_start"], segments["key_end"], history.segment_keys["id"]
    return np.asarray(_sum_key_weights(indices, starts, ends, segments["cost"], segments["part"], key_ids, key_weights))


@compile_function
def _sum_key_weights(indices: Any, starts: Any, ends: Any, costs: Any, parts: Any, key_ids: Any, weights: Any) -> Any:
    key_count, group_count = weights.shape
    holder_counts, cheapest = np.zeros(key_count, np.int32), np.zeros(key_count, np.int32)
    for index in indices:
        for offset in range(starts[index], ends[index]):
            key = key_ids[offset]
            if holder_counts[key] == 0 or costs[index] <= costs[cheapest[key]]:
                cheapest[key] = index
            holder_counts[key] += 1
    sums, scale = np.zeros((len(indices), 2 * group_count + 3), np.float32), _FEATURE_GAIN / _WEIGHT_SCALE
    part_start = 0
    for row, index in enumerate(indices):
        for offset in range(starts[index], ends[index]):
            key = key_ids[offset]
            share, whole = np.float32(scale / holder_counts[key]), np.float32(scale * (cheapest[key] == index))
            for group in range(group_count):
                sums[row, group] += weights[key, group] * share
                sums[row, group_count + group] += weights[key, group] * whole
        if row + 1 == len(indices) or parts[indices[row + 1]] != parts[index]:
            sums[part_start : row + 1, -3] = sums[part_start : row + 1, 0].sum()
            sums[part_start : row + 1, -2] = row - part_start
            part_start = row + 1
        elif indices[row + 1] == index + 1:
            sums[row : row + 2, -1] += 1
    return sums
