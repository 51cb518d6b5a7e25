"""One retention decision: the candidates, their features, and the selection by priority within a budget."""

import copy
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from ctwm_gym.errors import InputError, check_count
from ctwm_gym.memory.budget import Budget, render_within_budget
from ctwm_gym.memory.ctwm.steps.features import SEGMENT_FEATURE_NAMES, compute_features
from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.parts import Role
from ctwm_gym.memory.ctwm.steps.rendering import NEW_EPISODE_LINE, render_step
from ctwm_gym.memory.ctwm.steps.selection import select_in_order
from ctwm_gym.memory.ctwm.steps.utility import compute_utilities
from ctwm_gym.memory.rendering import HEADER
from ctwm_gym.memory.retention.coverage import COVERAGE_FEATURE_NAMES, compute_coverage, compute_key_weights

type Observation = dict[str, NDArray[Any]]
type _Tables = tuple[NDArray[np.uint16], NDArray[np.uint8]]

FEATURE_NAMES = (
    *SEGMENT_FEATURE_NAMES,
    "parent_tokens",
    "ctwm_own_utility",
    "ctwm_utility",
    *COVERAGE_FEATURE_NAMES,
    "tokens",
    "is_kept",
)
"""The columns of `observation["features"]`. Each is `log(1 + x)` of a count, age, share or flag."""
MAX_FEATURE_VALUE = 32
DEFAULT_MAX_CANDIDATES = 256

_FEATURE_SCALE = 2**16 // MAX_FEATURE_VALUE
"""Features are stored as 16-bit fixed-point numbers, which halves the size of a precomputed episode."""
_MAX_TABLE_ROWS = 1_000_000
"""Features are tabulated for all segments while steps times segments is below this, since that grows quadratically."""


class Snapshot(Struct, gc=False):
    """The history at one step, with all that does not depend on what was kept.

    Attributes:
        history: The steps so far.
        arrivals: The segments that have left the observation at this step, with the calls that they belong to.
        tables: The fixed-point features of every segment and the weights of every key, or None if they are
            computed on demand.
    """

    history: StepHistory
    arrivals: Indices
    tables: _Tables | None


def compute_arrival_steps(history: StepHistory) -> Indices:
    """Return the step at which each segment becomes a candidate. For an observation, that is the next step."""
    is_observation = history.parts["role"][history.segments["part"]] > Role.CALL
    return np.asarray(history.segments["step"] + is_observation, np.int32)


def take_snapshot(history: StepHistory, previous_step_count: int) -> Snapshot:
    """Return the latest step's snapshot, given the number of steps that `history` had at the previous decision."""
    arrival_steps = compute_arrival_steps(history)
    arrivals = np.flatnonzero((arrival_steps >= previous_step_count) & (arrival_steps < len(history.steps)))
    is_small = len(history.steps) * len(history.segments) < _MAX_TABLE_ROWS
    tables = _compute_tables(history, np.arange(len(history.segments), dtype=np.int32)) if is_small else None
    return Snapshot(history, history.add_parents(arrivals), tables)


def freeze_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return a copy that `Selector` reads identically after more steps are appended to the history."""
    history = copy.copy(snapshot.history)
    history.steps = history.steps.copy()
    history.parts = copy.deepcopy(history.parts)  # A later result marks an earlier one as superseded, here.
    return replace(snapshot, history=history)


def _compute_tables(history: StepHistory, indices: Indices) -> _Tables:
    costs, parents = history.segments["cost"], history.segments["parent"][indices]
    utilities = compute_utilities(history, indices, long_horizon=True)
    extras = [costs[parents] * (parents >= 0), 1000 * utilities.segment_values, 1000 * utilities.totals]
    table = np.column_stack([compute_features(history, indices), *np.log1p(extras, dtype=np.float32)])
    table = np.clip(table * _FEATURE_SCALE, 0, 2**16 - 1).astype(np.uint16, order="C")
    return table, compute_key_weights(history, utilities)


class Candidates:
    """What was kept and what has arrived, in reading order. Neighbours are merged if there are too many.

    Attributes:
        segments: The sorted indices of the segments.
        bounds: Candidate `i` consists of `segments[bounds[i] : bounds[i + 1]]`.
        token_counts: The tokens of each candidate, without markers and calls.
    """

    def __init__(self, snapshot: Snapshot, kept: Indices, max_count: int) -> None:
        self.snapshot, self._max_count = snapshot, max_count
        states = np.zeros(len(snapshot.history.segments), np.int8)
        states[snapshot.arrivals] = 1
        states[kept] = 2
        self.segments: Indices = states.nonzero()[0].astype(np.int32)
        self._is_kept = states.take(self.segments) == 2
        self.bounds = _compute_bounds(len(self.segments), len(kept), max_count)
        self.token_counts = self.merge_values(np.add, snapshot.history.segments["cost"][self.segments])

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def merge_values(self, function: np.ufunc, values: NDArray[Any]) -> NDArray[Any]:
        """Reduce a value for each of `segments` to a value for each candidate."""
        return values if len(self) == len(values) else function.reduceat(values, self.bounds[:-1])

    def build_observation(self) -> Observation:
        """Return the zero-padded features and the mask. A merged candidate has the maxima of its segments."""
        history, tables, rows = self.snapshot.history, self.snapshot.tables, self.segments
        features = np.zeros((self._max_count, len(FEATURE_NAMES)), np.float32)
        mask = np.zeros(self._max_count, np.int8)
        if count := len(self):
            if tables is None:  # Some features are means over a part, so whole parts are computed.
                parts = history.segments["part"]
                indices = np.flatnonzero(np.isin(parts, parts[rows])).astype(np.int32)
                tables, rows = _compute_tables(history, indices), indices.searchsorted(rows).astype(np.int32)
            table, key_weights = tables
            static, dynamic = features[:count, : table.shape[1]], features[:count, table.shape[1] :]
            np.multiply(self.merge_values(np.maximum, table.take(rows, axis=0)), np.float32(1 / _FEATURE_SCALE), static)
            dynamic[:, :-2] = self.merge_values(np.maximum, compute_coverage(history, self.segments, key_weights))
            dynamic[:, -2] = self.token_counts
            dynamic[:, -1] = self.merge_values(np.maximum, self._is_kept)
            dynamic[:] = np.log(dynamic + 1)
            mask[:count] = 1
        return {"features": features, "mask": mask}


def _compute_bounds(segment_count: int, kept_count: int, max_count: int) -> NDArray[np.int64]:
    """Merge the arrivals into the slots that the kept segments leave, which are at least half of `max_count`."""
    if segment_count <= max_count:
        return np.arange(segment_count + 1)
    new_slots = min(segment_count - kept_count, max(max_count - kept_count, max_count // 2))
    kept_bounds = np.arange(max_count - new_slots) * kept_count // (max_count - new_slots or 1)
    new_bounds = kept_count + np.arange(new_slots + 1) * (segment_count - kept_count) // (new_slots or 1)
    return np.concatenate([kept_bounds, new_bounds])


class Selector:
    """Keeps the candidates with the highest priorities whose rendered text fits a budget.

    Args:
        max_candidates: The length of an action.
        min_priority: A candidate with at most this priority is evicted even if it fits. By default only -inf is.
    """

    def __init__(self, max_candidates: int, min_priority: float | None) -> None:
        self.max_candidates = check_count("max_candidates", max_candidates, minimum=2, maximum=2**16)
        if not (min_priority is None or (isinstance(min_priority, int | float) and np.isfinite(min_priority))):
            raise InputError(f"min_priority must be a finite number or None, got {min_priority!r}.")
        self._min_priority = -np.inf if min_priority is None else min_priority

    def select_segments(self, candidates: Candidates, action: ArrayLike, budget: Budget) -> tuple[Indices, str]:
        """Return the sorted segments to keep, and their text. Among equal priorities the newest is first."""
        priorities = self._check_action(action, len(candidates))
        order = priorities.argsort(kind="stable")[::-1][: np.count_nonzero(priorities > self._min_priority)]
        if len(candidates) < len(candidates.segments):
            sizes = np.diff(candidates.bounds)[order]
            order = np.arange(sizes.sum()) + (candidates.bounds[order] + sizes - sizes.cumsum()).repeat(sizes)
        history, ordered_segments, kept = candidates.snapshot.history, candidates.segments.take(order), NO_INDICES

        def render(max_tokens: int) -> tuple[str, tuple[()]]:
            nonlocal kept
            kept = np.sort(select_in_order(history, ordered_segments, max_tokens - budget.count(f"{HEADER}\n")))
            return _render_segments(history, kept), ()

        text = render_within_budget(budget, render).text
        return kept if text else NO_INDICES, text

    def _check_action(self, action: ArrayLike, candidate_count: int) -> NDArray[np.float64]:
        try:
            priorities = np.asarray(action, np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"action must be an array of priorities, got {action!r:.60}.") from error
        if priorities.shape != (self.max_candidates,):
            raise InputError(
                f"action must have shape ({self.max_candidates},), a priority for each row of the observation, "
                f"got shape {priorities.shape}."
            )
        if (is_nan := np.isnan(priorities[:candidate_count])).any():
            raise InputError(f"action[{is_nan.argmax()}] is NaN. Each candidate's priority must be a number.")
        return priorities[:candidate_count]


def _render_segments(history: StepHistory, indices: Indices) -> str:
    """Render sorted segments that include their parents. Unlike `StepHistory.render`, it supports a frozen snapshot."""
    if not len(indices):
        return ""
    steps = history.segments["step"][indices]
    bounds = [0, *((steps[1:] != steps[:-1]).nonzero()[0] + 1).tolist(), len(indices)]
    part_starts = history.parts["step"].searchsorted(np.arange(len(history.steps) + 1)).tolist()
    is_superseded, index_list, step_list = history.parts["is_superseded"].tolist(), indices.tolist(), steps.tolist()
    lines = [HEADER]
    for start, end in pairwise(bounds):
        step_index = step_list[start]
        step, first_segment = history.steps[step_index], history.step_starts[step_index]
        if step_index and step.parts[0].role > Role.CALL:
            lines.append(NEW_EPISODE_LINE)
        flags = is_superseded[part_starts[step_index] : part_starts[step_index + 1]]
        lines.append(
            render_step(
                step,
                [index - first_segment for index in index_list[start:end]],
                superseded_parts=[part for part, flag in enumerate(flags) if flag],
                is_current=step_index == len(history.steps) - 1,
                plain_parts=history.plain_parts[step_index],
            )
        )
    return "\n".join(lines)
