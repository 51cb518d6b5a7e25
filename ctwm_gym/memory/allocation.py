"""Allocation: how much of each ranked record to render. "rank" is CTWM's rule, and the others are its ablations."""

from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec.structs import replace

from ctwm_gym.memory import rendering
from ctwm_gym.memory.budget import Budget, render_within_budget
from ctwm_gym.memory.kind import KINDS
from ctwm_gym.memory.records import Candidate, Recall, Record
from ctwm_gym.memory.selection import MIN_RECORD_TOKENS, AllocationRequest, select_segments, with_all_pieces

_MAX_SKIPPED_RECORDS = 32
"""Greedy packing stops after this many consecutive records exceed the remaining tokens."""
_MIN_SHARE_TOKENS = 2.9
"""About the cost of the shortest record. At tau=1 the core has 3 ranks for 16 tokens, and 13 for 128."""
_MAX_CORE_SIZE = 4096


Core = dict[int, Candidate]
"""The candidates to render, by rank from 0. A partly rendered record has an `excerpt`."""


def shares(m: int, tau: float) -> list[float]:
    """Each rank's share of the budget.

    Args:
        m: The number of ranks.
        tau: The exponent. A higher one favours the first ranks more.

    Returns:
        r^-tau / sum(j^-tau), for the ranks r from 1 to m.
    """
    weights = [float(rank**-tau) for rank in range(1, m + 1)]
    total = sum(weights)
    return [weight / total for weight in weights]


def get_core_size(tokens: int, tau: float) -> int:
    """Return the largest number of ranks for which the last rank's share of `tokens` covers the shortest record."""
    return len(_get_core_weights(tokens, tau))


@lru_cache(maxsize=256)
def _get_core_weights(tokens: int, tau: float) -> list[float]:
    weights, total = [1.0], 1.0
    while len(weights) < _MAX_CORE_SIZE:
        weight = (len(weights) + 1) ** -tau
        total += weight
        if tokens * weight / total < _MIN_SHARE_TOKENS:
            break
        weights.append(weight)
    return weights


def allocate_by_rank(request: AllocationRequest) -> Core:
    """Select pieces in order of rank share x utility / tokens."""
    weights = _get_core_weights(request.budget.tokens, request.tau)
    core = request.candidates[: len(weights)]
    if core and all(each.record.fact is None and each.record.state == core[0].record.state for each in core):
        # Transitions from one state are indivisible and share their heading, so that order is the rank order.
        return _pack_records(replace(request, candidates=core), skip_oversized=True)[0]
    return select_segments(request, weights)


def allocate_equally(request: AllocationRequest) -> Core:
    """Select from the same core, with the same share for every rank."""
    return select_segments(request, [1.0] * get_core_size(request.budget.tokens, request.tau))


def allocate_by_probability(request: AllocationRequest) -> Core:
    """Select from all candidates, weighted by the retriever's relevance probabilities instead of ranks."""
    return select_segments(request, [candidate.chance for candidate in request.candidates])


def allocate_greedily(request: AllocationRequest) -> Core:
    """Select whole records in rank order, skipping those that do not fit."""
    return _pack_records(request, skip_oversized=True)[0]


def allocate_with_truncation(request: AllocationRequest) -> Core:
    """Select whole records in rank order, then the best pieces of the first that does not fit."""
    core, max_tokens = _pack_records(request, skip_oversized=False)
    oversized = request.candidates[len(core) : len(core) + 1]
    excerpts = select_segments(replace(request, candidates=oversized, max_tokens=max_tokens), [1.0])
    return core | {len(core): candidate for candidate in excerpts.values()}


ALLOCATIONS: dict[str, Callable[[AllocationRequest], Core]] = {
    "rank": allocate_by_rank,
    "greedy": allocate_greedily,
    "cut": allocate_with_truncation,
    "equal": allocate_equally,
    "pieces": allocate_by_probability,
}


def pack(records: Iterable[Record], budget: Budget, encoding: str = "compact") -> Recall:
    """Render a memory block for a policy of your own.

    Args:
        records: The records to show, in order of priority. One that does not fit is skipped.
        budget: The budget that `Policy.recall` received.
        encoding: "compact", "plain" or "verbose".

    Returns:
        A block of as many of the records as fit, in the given order.
    """
    candidates = [Candidate(record) for record in records]

    def render(max_tokens: int) -> tuple[str, list[Record]]:
        core = allocate_greedily(
            AllocationRequest(candidates, max_tokens - budget.count(rendering.HEADER), budget, encoding)
        ).values()
        text = rendering.render_records(core, encoding)
        return text and rendering.HEADER + text, [candidate.record for candidate in core]

    return render_within_budget(budget, render)


def _pack_records(request: AllocationRequest, skip_oversized: bool) -> tuple[Core, int]:
    """Return the whole records that fit, and the remaining tokens."""
    core: Core = {}
    max_tokens, previous, skipped_count = request.max_tokens, None, 0
    by_heading: dict[str, Record] = {}
    for rank, candidate in enumerate(map(with_all_pieces, request.candidates)):
        record = candidate.record
        # Chronologically rendered records share one heading, whatever their ranks.
        heading = rendering.render_heading(record, request.encoding) if KINDS[record.kind].in_time_order else ""
        predecessor = by_heading.get(heading, previous) if heading else previous
        cost = request.budget.count(rendering.render_record(candidate, predecessor, request.encoding))
        if cost <= max_tokens:
            by_heading[heading] = record
            core[rank] = candidate
            max_tokens, previous, skipped_count = max_tokens - cost, record, 0
        else:
            skipped_count += 1
        if max_tokens < MIN_RECORD_TOKENS or skipped_count == (_MAX_SKIPPED_RECORDS if skip_oversized else 1):
            break
    return core, max_tokens
