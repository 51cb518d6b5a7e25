"""The bounded set of segments that are scored at each step."""

import numpy as np

from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.model import NeedModel
from ctwm_gym.memory.ctwm.steps.utility import compute_utilities

POOL_SIZE = 1200
_PRUNING_SIZE = 1600
_MAX_RETRIEVED_KEY_COUNT = 4
"""An old segment returns to the pool when a new step has one of its keys, if at most so many segments have that."""
_MAX_RETRIEVED_COUNT = 300
"""A step that would retrieve more retrieves none, since a long table shares numbers with the history by chance."""


class CandidatePool:
    """The new segments, the most useful older ones, and those that a new step refers to.

    It depends only on the history, so replaying the steps restores it. Call `update` after each `history.append`.
    """

    def __init__(self, history: StepHistory, model: NeedModel | None = None) -> None:
        self._history, self._model = history, model
        self._indices = NO_INDICES

    def update(self) -> None:
        """Add the latest step, after pruning the pool if it is full."""
        history, table = self._history, self._history.keys.table
        start, end = history.step_starts[-2:]
        if len(self._indices) > _PRUNING_SIZE:
            totals = compute_utilities(history, self._indices, long_horizon=True, model=self._model).totals
            densities = totals / (history.segments["cost"][self._indices] + 4)
            self._indices = np.sort(self._indices[np.argsort(-densities, kind="stable")[:POOL_SIZE]])
        if len(self._indices) < start:
            keys = history.get_keys(start, end)
            retrieved = table["previous_segment"][keys[table["segment_count"][keys] <= _MAX_RETRIEVED_KEY_COUNT]]
            if np.count_nonzero(retrieved >= 0) <= _MAX_RETRIEVED_COUNT:
                self._indices = merge_sorted(self._indices, retrieved[retrieved >= 0])
        self._indices = np.concatenate([self._indices, np.arange(start, end, dtype=np.int32)])

    def get_candidates(self, max_tokens: int) -> Indices:
        """Return the sorted candidates. They include the latest `max_tokens` tokens, so they can fill any budget."""
        segments = self._history.segments
        recent_costs = segments["cost"][::-1][: max_tokens // 2].cumsum()
        start = len(segments) - int(recent_costs.searchsorted(max_tokens))
        indices = np.concatenate(
            [self._indices[self._indices < start], np.arange(start, len(segments), dtype=np.int32)]
        )
        return np.asarray(indices[~(segments["is_evicted"][indices] | segments["is_obsolete"][indices])])


def merge_sorted(indices: Indices, others: Indices) -> Indices:
    """Return the sorted union. It is several times as fast as `np.union1d`, since `indices` is already sorted."""
    merged = np.sort(np.concatenate([indices, others]), kind="stable")
    return np.concatenate([merged[:1], merged[1:][merged[1:] > merged[:-1]]])
