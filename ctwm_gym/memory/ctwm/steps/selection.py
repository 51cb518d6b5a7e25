"""Select segments within a token budget, each with everything that a faithful transcript requires."""

from collections.abc import Iterable, Sequence

import numpy as np

from ctwm_gym.compilation import Array
from ctwm_gym.memory.ctwm.steps import _greedy
from ctwm_gym.memory.ctwm.steps.features import Floats
from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.utility import Utilities

_MAX_REQUEST_SHARE = 1 / 2
"""Of the budget, at most, for the user's prohibitions, requests and corrections, with their markers."""
_ALL_REQUESTS_SHARE = 1 / 3
"""They are all selected first if their text is within this share, and so is the whole task if that fits too."""
_REQUEST_SHARE, _MIN_REQUEST_TOKENS = 1 / 8, 40
"""Otherwise the prohibitions are, and other requests within the larger of these. The rest compete by utility."""
_PASSAGE_PENALTY_SHARE = 1 / 20
_MAX_PASSAGE_PENALTY = 40.0
"""Each separate passage of a part counts as this share of the budget, up to this many tokens, so that they are few."""
_REQUIREMENT_SHARE = 0.8
"""The share of a call's or parent's cost that one segment is charged in a comparison, since others will share it."""
_EXCESS_PENALTY = 0.5
"""What each token beyond a step's quota counts in addition."""


def select_segments(
    history: StepHistory,
    utilities: Utilities,
    max_tokens: int,
    *,
    visible: Indices = NO_INDICES,
    quotas: Floats | None = None,
    has_summary: bool = False,
) -> Indices:
    """Select the user's requests, and then other segments by marginal utility per token.

    A segment is selected only with its call and the start of its JSON object, a request only with its later
    corrections, and a superseded result only with the latest one if that is short.

    Args:
        history: The steps so far.
        utilities: The candidates and their utilities.
        max_tokens: The limit on the estimated size of the rendered selection. The exact size may differ by a few
            percent, so count it, and select again with a lower limit if it is over.
        visible: Segments that the reader sees anyway. They are not selected, they satisfy requirements, and their
            keys have no utility.
        quotas: For each step, the tokens that it is entitled to. Further tokens count more when segments are compared.
        has_summary: Whether the caller names in a summary each command of `history.split_lone_commands`.

    Returns:
        The selected segments, in the order of selection.
    """
    segment_values = np.zeros(len(history.segments), np.float32)
    segment_values[utilities.indices] = utilities.segment_values
    key_values = np.zeros(len(history.keys.table), np.float32)
    key_values[utilities.keys] = utilities.key_values
    states = (history.segments["is_evicted"] | history.segments["is_obsolete"]) * np.int8(_greedy.VISIBLE)
    states[visible] = _greedy.VISIBLE
    requests, values = _list_requests(history, states, max_tokens), (segment_values, key_values)
    return _run_kernel(history, utilities.indices, visible, requests, values, states, quotas, max_tokens, has_summary)


def select_in_order(history: StepHistory, indices: Sequence[int] | Indices, max_tokens: int) -> Indices:
    """Select `indices` in the given order, skipping those that do not fit in `max_tokens`.

    Nothing is added but a segment's call and the start of its JSON object, so this serves a policy of your own.
    `max_tokens` and the result are as in `select_segments`.
    """
    ordered = np.array(indices, np.int32), np.full(len(indices), max_tokens, np.int64)
    values = np.zeros(len(history.segments), np.float32), np.zeros(len(history.keys.table), np.float32)
    states = np.zeros(len(history.segments), np.int8)
    return _run_kernel(
        history, NO_INDICES, NO_INDICES, ordered, values, states, None, max_tokens, adds_requirements=False
    )


def _list_requests(history: StepHistory, states: Array, max_tokens: int) -> tuple[Array, Array]:
    """Return the segments to select before any other, and for each the maximum cost of the selection with it."""
    prohibitions, requests = history.requests.list_requests()
    task_segments = history.requests.task_segments[:max_tokens]  # A segment costs at least one token.

    def fits(*groups: Iterable[int]) -> bool:
        distinct = [index for index in set().union(*groups) if not states[index]]
        return bool(history.segments["cost"][distinct].sum() <= max_tokens * _ALL_REQUESTS_SHARE)

    if fits(prohibitions, requests, task_segments):
        requests += task_segments
    indices = np.array(prohibitions + requests, np.int32)
    limits = np.full(len(indices), int(max_tokens * _MAX_REQUEST_SHARE), np.int64)
    if not fits(prohibitions, requests):
        limits[len(prohibitions) :] = max(max_tokens * _REQUEST_SHARE, min(_MIN_REQUEST_TOKENS, max_tokens // 2))
    return indices, limits


def _run_kernel(
    history: StepHistory,
    candidates: Indices,
    visible: Indices,
    ordered: tuple[Array, Array],
    values: tuple[Floats, Floats],
    states: Array,
    quotas: Floats | None,
    max_tokens: int,
    has_summary: bool = False,
    adds_requirements: bool = True,
) -> Indices:
    segments, parts, _, key_ids = history.get_tables()
    penalty = min(max_tokens * _PASSAGE_PENALTY_SHARE, _MAX_PASSAGE_PENALTY)
    output = np.empty(3 * len(segments) + 2 * _greedy.OUTPUT_MARGIN, np.int32)
    count = _greedy.select_greedily(
        candidates,
        visible,
        ordered,
        (max_tokens, adds_requirements, has_summary, int(penalty), penalty, _REQUIREMENT_SHARE, _EXCESS_PENALTY),
        (*values, np.full(len(history.steps), max_tokens, np.float32) if quotas is None else quotas.astype(np.float32)),
        (segments, parts, key_ids, history.actions.rows),
        states,
        output,
    )
    return output[:count]
