"""CTWM's ranking of steps, and the allocation of the budget among them."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ctwm_gym.memory import rendering
from ctwm_gym.memory.allocation import Core, get_core_size, shares
from ctwm_gym.memory.budget import Budget
from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.model import NeedModel
from ctwm_gym.memory.ctwm.steps.parts import Role, get_action_name
from ctwm_gym.memory.ctwm.steps.pool import CandidatePool
from ctwm_gym.memory.ctwm.steps.selection import select_segments
from ctwm_gym.memory.ctwm.steps.utility import Utilities, compute_utilities
from ctwm_gym.memory.policy import Retriever
from ctwm_gym.memory.records import STEP, Candidate, Group, Record
from ctwm_gym.memory.selection import AllocationRequest
from ctwm_gym.memory.store import Store
from ctwm_gym.percept import Percept, slice_parts
from ctwm_gym.token_cache import get_uncached_counter
from ctwm_gym.tokens import TokenCounter

_TRIED_HERE_UTILITY = 0.3
"""Of what an admissible action did when it was taken on this same observation."""
_WHOLE_HISTORY_TOLERANCE = 1.25
"""The whole history is rendered and counted if the costs of its segments are within this multiple of the budget."""
_MIN_EVICTED_STEPS = 64
"""The history is rebuilt without its evicted steps when they outnumber both this and the others."""
_MAX_SUMMARY_NAMES = 8
_SUMMARIZED_STEP_COUNT = 32
_SUMMARY_SHARE = 1 / 64
_NAME_TOKENS = 6


class _Step(msgspec.Struct, array_like=True, gc=False):
    """A step's record, and whether its action was inadmissible."""

    record: Record
    is_inadmissible: bool = False


class StepRetriever(Retriever):
    """Ranks steps by the utility of their segments, and selects segments within each rank's share.

    Attributes:
        model: The predictor of needs, or None for the one that ships with the package.
    """

    model: NeedModel | None = None

    def reset(self) -> None:
        self._steps: list[_Step] | None = None
        """None until it is filled from the store, which may already hold steps."""
        self._history: StepHistory | None = None
        self._indices_by_record: dict[Record, list[int]] = {}
        self._evicted_count = 0
        self._utilities: Utilities | None = None
        self._named_steps: list[int] = []
        """The steps of which only the command was selected. The summary names them."""

    def observe(self, store: Store, action: str | None, percept: Percept) -> None:
        self._utilities = None
        current = _get_current_record(store)
        if self._steps is None:
            self._set_steps([_Step(record) for record in store.of_kind(STEP) if record is not current])
        assert self._steps is not None
        if current is not None:
            self._indices_by_record.setdefault(current, []).append(len(self._steps))
            self._steps.append(_Step(current, action is not None and percept.digest and current.action is None))
        if len(self._indices_by_record) > len(store.of_kind(STEP)):
            self._evict_steps(store)

    def rank(self, store: Store, percept: Percept, budget: Budget) -> list[Candidate]:
        history = self._update_history(store, get_uncached_counter(budget.count))
        self._store, self._has_current = store, _get_current_record(store) is not None
        self._observation = history.get_observation_indices() if self._has_current else NO_INDICES
        self._pinned, self._named_steps = history.find_pinned_segments(percept.pinned), []
        self._tried_here = self._find_tried_steps(store, percept)
        indices = self._pool.get_candidates(min(budget.tokens, history.total_cost))
        is_observation = history.parts["role"][history.segments["part"][indices]] > Role.CALL
        indices = indices[~(is_observation & (indices >= history.step_starts[-2]) & self._has_current)]
        utilities = self._utilities = compute_utilities(history, indices, model=self.model)
        steps = history.segments["step"][indices]
        for step_index in self._tried_here:
            utilities.segment_values[indices == history.step_starts[step_index + 1] - 1] += _TRIED_HERE_UTILITY

        # A key's utility is credited to the latest step that has it.
        key_steps = history.segments["step"][history.keys.table["last_segment"][utilities.keys]]
        scores = np.bincount(steps, utilities.segment_values, len(history.steps))
        scores += np.bincount(key_steps, utilities.key_values, len(history.steps)) * (scores > 0)
        ranked = np.flatnonzero(scores)[::-1]
        ranked = ranked[np.argsort(-scores[ranked], kind="stable")][: get_core_size(budget.tokens, 0.5)]
        self._scores, self._ranked_steps = scores, ranked.tolist()
        return [self._make_candidate(step_index) for step_index in self._ranked_steps]

    def allocate(self, request: AllocationRequest, allocation: str) -> Core:
        history, max_tokens = self._history, request.max_tokens
        assert history is not None
        if allocation in ("greedy", "cut"):
            texts = history.render_steps(self._pack_steps(max_tokens, allocation), is_last_current=self._has_current)
        elif not (texts := self._render_whole_history(request)):
            tau = request.tau if allocation == "rank" else 0.0
            core = self._ranked_steps[
                : None if allocation == "pieces" else get_core_size(request.budget.tokens, request.tau)
            ]
            quotas = np.zeros(len(history.steps), np.float32)
            quotas[core] = max_tokens if allocation == "pieces" else max_tokens * np.array(shares(len(core), tau))
            selected = self._select_from_steps(core, max_tokens, quotas, request.has_summary)
            if request.has_summary:
                selected, self._named_steps = history.split_lone_commands(selected)
            texts = history.render_steps(selected, is_last_current=self._has_current, notes=self._make_notes(core))

        # A request, or the latest result of an action, may be shown although its step was not ranked.
        ranks = {step_index: rank for rank, step_index in enumerate(self._ranked_steps)}
        candidates = list(request.candidates[: len(ranks)])
        for step_index in texts:
            if ranks.setdefault(step_index, len(candidates)) == len(candidates):
                candidates.append(self._make_candidate(step_index))
        request.candidates, self._shown_steps = candidates, list(texts)
        return {ranks[index]: _with_excerpt(candidates[ranks[index]], text) for index, text in texts.items()}

    def summarise(
        self, store: Store, percept: Percept, core: Sequence[Record], tail: Sequence[Candidate]
    ) -> list[Group]:
        """Count the omitted steps, and name the actions of the highest-ranked ones."""
        assert self._steps is not None
        excluded = {*(self._shown_steps if core else ()), *[len(self._steps) - 1] * self._has_current}
        count = len(self._steps) - self._evicted_count - len(excluded)
        if count <= 0:
            return []
        latest_steps = range(len(self._steps))[: -_SUMMARIZED_STEP_COUNT - 1 : -1]
        facts = [
            self._steps[index].record.fact
            for index in [*self._named_steps, *self._ranked_steps[:_SUMMARIZED_STEP_COUNT], *latest_steps]
            if index not in excluded and self._is_held(index)
        ]
        names = dict.fromkeys(get_action_name(fact.action) for fact in facts if fact and fact.action)
        return [Group("earlier", count, tuple(filter(None, names))[: len(self._named_steps) + _MAX_SUMMARY_NAMES])]

    def summary_room(self, store: Store, percept: Percept, budget: Budget) -> int:
        if budget.tokens < 8 * _NAME_TOKENS:
            return 0
        return min(max(int(budget.tokens * _SUMMARY_SHARE), _NAME_TOKENS), _MAX_SUMMARY_NAMES * _NAME_TOKENS)

    def dump(self) -> tuple[list[_Step], list[int]] | None:
        """Return the steps in order, which the store lacks since it merges repeats, and the indices of those held."""
        held = sorted(index for indices in self._indices_by_record.values() for index in indices)
        return None if self._steps is None else (self._steps, held)

    def restore(self, saved: Any) -> None:
        if saved is not None:
            self._set_steps(*msgspec.convert(saved, tuple[list[_Step], list[int]]))

    def _set_steps(self, steps: list[_Step], held: list[int] | None = None) -> None:
        self._steps, self._history, self._indices_by_record = steps, None, {}
        self._evicted_count = 0 if held is None else len(steps) - len(held)
        for index in range(len(steps)) if held is None else held:
            self._indices_by_record.setdefault(steps[index].record, []).append(index)

    def _evict_steps(self, store: Store) -> None:
        assert self._steps is not None
        for record in self._indices_by_record.keys() - store.of_kind(STEP).keys():
            for index in self._indices_by_record.pop(record):
                self._evicted_count += 1
                if self._history is not None and index < len(self._history.steps):
                    self._history.evict_step(index)
        if self._evicted_count > max(_MIN_EVICTED_STEPS, len(self._steps) // 2):
            self._set_steps([step for index, step in enumerate(self._steps) if self._is_held(index)])

    def _is_held(self, step_index: int) -> bool:
        assert self._steps is not None
        indices = self._indices_by_record.get(self._steps[step_index].record)
        return indices is not None and step_index >= indices[0]

    def _update_history(self, store: Store, count_tokens: TokenCounter) -> StepHistory:
        """Append the new steps. That waits for the first `rank`, since only a budget has the token counter."""
        if self._steps is None:
            self._set_steps([_Step(record) for record in store.of_kind(STEP)])
        assert self._steps is not None
        if self._history is None or self._history.count_tokens != count_tokens:
            self._history = StepHistory(count_tokens)
            self._pool = CandidatePool(self._history, self.model)
        history = self._history
        for index in range(len(history.steps), len(self._steps)):
            step = self._steps[index]
            fact = step.record.fact
            assert fact is not None
            history.append(
                fact.action, fact.text, slice_parts(fact.text, fact.parts), fact.reward, step.is_inadmissible
            )
            self._pool.update()
            if not self._is_held(index):
                history.evict_step(index)
        return history

    def _find_tried_steps(self, store: Store, percept: Percept) -> list[int]:
        branches = store.exits.get(percept.state, {})
        records = [branches[action].most_frequent.record for action in percept.actions if action in branches]
        return [self._indices_by_record[record][-1] for record in records if record in self._indices_by_record]

    def _make_candidate(self, step_index: int) -> Candidate:
        assert self._steps is not None
        record = self._steps[step_index].record
        entry = self._store.entries[record]
        # A repeated step shares its entry. The stamp orders the steps for display.
        step = entry.step if step_index else 0
        return Candidate(record, float(self._scores[step_index]), entry.count, step, step_index)

    def _make_notes(self, step_indices: list[int]) -> dict[int, str]:
        assert self._history is not None
        counts = self._history.repeat_counts
        notes = {index: f"{counts[index]} times" for index in step_indices if index in counts}
        return notes | {index: f"here, {notes[index]}" if index in notes else "here" for index in self._tried_here}

    def _render_whole_history(self, request: AllocationRequest) -> dict[int, str]:
        """Return the transcripts of all steps if they fit, if necessary without the pinned sentences."""
        history, budget = self._history, request.budget
        assert history is not None
        hidden_cost = history.segments["cost"][np.concatenate([self._observation, self._pinned])].sum()
        if history.total_cost - hidden_cost > _WHOLE_HISTORY_TOLERANCE * budget.tokens:
            return {}
        indices = np.setdiff1d(np.flatnonzero(~history.segments["is_evicted"]), self._observation)
        for shown in (indices, np.setdiff1d(indices, self._pinned)):
            texts = history.render_steps(shown, is_last_current=self._has_current, marks_superseded=False)
            candidates = [_with_excerpt(self._make_candidate(index), text) for index, text in texts.items()]
            if budget.count(rendering.HEADER + rendering.render_records(candidates, request.encoding)) <= request.limit:
                return texts
        return {}

    def _select_from_steps(
        self, step_indices: list[int], max_tokens: int, quotas: Any = None, has_summary: bool = False
    ) -> Indices:
        history, utilities = self._history, self._utilities
        assert history is not None and utilities is not None
        is_included = np.zeros(len(history.steps), np.bool_)
        is_included[step_indices] = True
        mask = is_included.take(history.segments["step"][utilities.indices])
        utilities = replace(utilities, indices=utilities.indices[mask], segment_values=utilities.segment_values[mask])
        visible = np.concatenate([self._observation, self._pinned])
        return select_segments(history, utilities, max_tokens, visible=visible, quotas=quotas, has_summary=has_summary)

    def _pack_steps(self, max_tokens: int, allocation: str) -> list[int]:
        """Return the segments of whole steps in rank order. With "cut", the first that is too long is shown in part."""
        history, selected = self._history, []
        assert history is not None
        for step_index in self._ranked_steps:
            indices = np.setdiff1d(np.arange(*history.step_starts[step_index : step_index + 2]), self._observation)
            rows = np.unique(history.segments["part"][indices])
            cost = int(history.segments["cost"][indices].sum() + history.parts["marker_cost"][rows].sum())
            if cost <= max_tokens:
                selected += indices.tolist()
                max_tokens -= cost
            elif allocation == "cut":
                return [*selected, *self._select_from_steps([step_index], max_tokens).tolist()]
        return selected


def _get_current_record(store: Store) -> Record | None:
    """Return the step that led to the current observation."""
    latest = next(reversed(store.of_kind(STEP).values()), None)
    return latest.record if latest and latest.step == store.step else None


def _with_excerpt(candidate: Candidate, text: str) -> Candidate:
    return replace(candidate, record=replace(candidate.record, excerpt=text))
