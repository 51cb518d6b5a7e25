"""The pipeline of most policies (store, rank, allocate, render), and the controller for `tau="auto"`."""

import math
from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import msgspec
from msgspec import Struct, field

from ctwm_gym.errors import InputError, check_choice, check_count
from ctwm_gym.memory import rendering
from ctwm_gym.memory.allocation import ALLOCATIONS, Core, shares
from ctwm_gym.memory.budget import Budget, render_within_budget
from ctwm_gym.memory.kind import KINDS
from ctwm_gym.memory.policy import Policy, Retriever
from ctwm_gym.memory.records import Candidate, Group, Placement, Recall, Record
from ctwm_gym.memory.rendering import render_summary_within
from ctwm_gym.memory.selection import AllocationRequest, PieceCostCache
from ctwm_gym.memory.store import Store
from ctwm_gym.percept import Percept

_MAX_TAU = 50
_SHORTEST_SUMMARY = "\n+99 more"
_MIN_SUMMARY_BUDGET = 24
"""Below this budget a count would displace one of very few records, so the summary gets only unused tokens."""
_SUMMARY_SHARE = 1 / 32
"""The summary's default share of the budget. It is small, since a name is less informative than a piece."""


class Pipeline(Policy):
    """Shows a retriever's top-ranked records within the budget.

    Args:
        retriever: Ranks the stored records.
        allocation: "rank" is CTWM's graded allocation. The others are "greedy" (whole records), "cut" (whole
            records, then part of one), "equal" (equal shares) and "pieces" (pieces without ranks).
        tau: The exponent of the rank shares, or "auto". The default is 1.
        summary_tokens: The tokens reserved for the tail summary, up to a third of the budget. It also gets the
            tokens that the core does not use. None derives it from the budget, and 0 disables the summary.
        encoding: "compact", "plain" or "verbose".
        capacity: The maximum number of stored records.
    """

    def __init__(
        self,
        retriever: Retriever,
        *,
        allocation: str = "greedy",
        tau: float | str | None = None,
        summary_tokens: int | None = 0,
        encoding: str = "compact",
        capacity: int | None = None,
    ) -> None:
        super().__init__(capacity=capacity)
        self.retriever = retriever
        self.allocation = check_choice("allocation", allocation, ALLOCATIONS)
        self.summary_tokens = None if summary_tokens is None else check_count("summary_tokens", summary_tokens)
        self.encoding = check_choice("encoding", encoding, rendering.ENCODINGS)
        if tau is not None and allocation != "rank":
            raise InputError(f'tau has no effect with allocation={allocation!r}. Omit tau, or pass allocation="rank".')
        self.tau = 1.0 if tau is None else tau

    @property
    def tau(self) -> float:
        """The current exponent. Set it to a number or to "auto" between steps."""
        return self._controller.tau if self._controller else self._tau

    @tau.setter
    def tau(self, tau: float | str) -> None:
        if tau != "auto" and not (isinstance(tau, Real) and 0 <= float(tau) <= _MAX_TAU):
            raise InputError(f'tau must be a number from 0 to {_MAX_TAU}, or "auto", not {tau!r}.')
        self._controller = TauController() if tau == "auto" else None
        self._tau = 1.0 if tau == "auto" else float(tau)

    def reset(self, seed: int) -> None:
        self.store = Store(seed, self.capacity, self.retriever.worth)
        self.retriever.reset()
        self._controller = self._controller and TauController()
        self._request: AllocationRequest | None = None
        self._core: Core = {}
        self._piece_costs = PieceCostCache()

    def observe(self, action: str | None, percept: Percept) -> None:
        self._request = None
        self.store.observe(action, percept)
        self.retriever.observe(self.store, action, percept)
        if self._controller:
            self._controller.observe(self.store.written)

    def recall(self, percept: Percept, budget: Budget) -> Recall:
        candidates = self.retriever.rank(self.store, percept, budget)
        request = self._request = AllocationRequest(
            candidates, 0, budget, self.encoding, self.tau, percept.cue or "", self._piece_costs
        )
        recall = render_within_budget(budget, lambda max_tokens: self._render(request, percept, max_tokens))
        if not recall.shown:
            self._core = {}
        if self._controller:
            self._controller.record_recall(recall.shown, self._get_tail(request))
        return recall

    def ranking(self) -> tuple[Record, ...]:
        return tuple([candidate.record for candidate in self._request.candidates]) if self._request else ()

    def explain(self) -> list[Placement]:
        """Return the allocation result for each candidate of this step."""
        if (request := self._request) is None:
            return []
        rank_shares = shares(len(request.candidates), request.tau) if self.allocation == "rank" else None
        placements = []
        for rank, candidate in enumerate(request.candidates):
            shown = self._core.get(rank)
            tokens = request.budget.count(rendering.render_body(shown, self.encoding)) if shown else 0
            record, share = (shown or candidate).record, rank_shares[rank] if rank_shares else None
            placements.append(Placement(rank + 1, record, candidate.score, share, tokens, "core" if shown else "tail"))
        return placements

    def dump(self) -> dict[str, Any]:
        return super().dump() | {"retriever": self.retriever.dump(), "controller": self._controller}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.retriever.restore(saved["retriever"])
        if self._controller and saved["controller"]:
            self._controller = msgspec.convert(saved["controller"], TauController)

    def _render(self, request: AllocationRequest, percept: Percept, max_tokens: int) -> tuple[str, list[Record]]:
        store, budget = self.store, request.budget
        content_tokens = max_tokens - budget.count(rendering.HEADER)
        request.max_tokens = content_tokens - self._get_summary_tokens(percept, max_tokens, budget)
        request.limit, request.has_summary = max_tokens, self.summary_tokens != 0
        self._core = self.retriever.allocate(request, self.allocation)
        core = self._sort_for_display(list(self._core.values()))
        text = rendering.HEADER + rendering.render_records(core, self.encoding)
        shown = [candidate.record for candidate in core]
        if request.has_summary:
            groups = self.retriever.summarise(store, percept, shown, self._get_tail(request))
            if store.evicted and self.retriever.counts_evicted:
                groups.append(Group("forgotten", store.evicted))
            if groups:
                text += render_summary_within(
                    groups, shown[-1] if shown else None, max_tokens - budget.count(text), budget
                )
        return "" if text == rendering.HEADER else text, shown

    def _get_summary_tokens(self, percept: Percept, max_tokens: int, budget: Budget) -> int:
        if self.summary_tokens == 0:
            return 0
        if self.summary_tokens is None and budget.tokens < _MIN_SUMMARY_BUDGET:
            return 0
        requested = int(max_tokens * _SUMMARY_SHARE) if self.summary_tokens is None else self.summary_tokens
        required = min(budget.count(_SHORTEST_SUMMARY), max_tokens // 3) + self.retriever.summary_room(
            self.store, percept, budget
        )
        return max(min(requested, max_tokens // 3), min(required, max_tokens * 2 // 3))

    def _get_tail(self, request: AllocationRequest) -> Sequence[Candidate]:
        core = self._core
        return [candidate for rank, candidate in enumerate(request.candidates) if rank not in core]

    def _sort_for_display(self, core: list[Candidate]) -> list[Candidate]:
        """Sort by rank, followed by the chronological kinds, such as turns and steps, oldest first."""
        if not self.store.kinds:
            return core
        by_rank = [each for each in core if not KINDS[each.record.kind].in_time_order]
        by_time = [each for each in core if KINDS[each.record.kind].in_time_order]
        return by_rank + sorted(by_time, key=_get_time_key)


def _get_time_key(candidate: Candidate) -> tuple[str, int]:
    fact = candidate.record.fact
    return (fact and fact.time) or "", candidate.stamp


MIN_AUTO_TAU, MAX_AUTO_TAU = 0.25, 2.0
_LEARNING_RATE = 0.05
_ACCESS_WINDOW = 200
_UNIFORM_TOP_SHARE = 0.15
"""Accesses count as uniform if the top tenth of the records have less than this share of them."""


class TauController(Struct):
    """Lowers tau when the outcome was in the tail or accesses are uniform, and raises it when the core was wrong."""

    tau: float = 1.0
    core: list[Record] = field(default_factory=list)
    tail: list[Record] = field(default_factory=list)
    reads: list[Record] = field(default_factory=list)
    is_uniform: bool = field(default=False, name="even")

    def record_recall(self, core: Sequence[Record], tail: Sequence[Candidate]) -> None:
        self.core, self.tail = list(core), [candidate.record for candidate in tail]
        self.reads += core
        if len(self.reads) >= _ACCESS_WINDOW:
            counts = Counter(self.reads)
            top = counts.most_common(max(len(counts) // 10, 1))
            self.is_uniform = sum(count for _, count in top) < _UNIFORM_TOP_SHARE * len(self.reads)
            self.reads = []

    def observe(self, written: Sequence[Record]) -> None:
        """Update tau by comparing the last recall with the records that the next step wrote."""
        gradient = -0.5 if self.is_uniform else 0.0
        if written and written[0].is_transition:
            transition = written[0]
            shown, omitted = _get_next_states(self.core, transition), _get_next_states(self.tail, transition)
            if omitted and not shown:  # The core omitted every candidate for this action: the costliest miss.
                self.tau /= 2
            elif transition.next_state in omitted:
                gradient -= 1
            elif shown and transition.next_state not in shown:
                gradient += 1
        self.core, self.tail = [], []
        self.tau = min(max(self.tau * math.exp(_LEARNING_RATE * gradient), MIN_AUTO_TAU), MAX_AUTO_TAU)


def _get_next_states(records: Sequence[Record], transition: Record) -> list[str | None]:
    return [each.next_state for each in records if each.action == transition.action and each.state == transition.state]
