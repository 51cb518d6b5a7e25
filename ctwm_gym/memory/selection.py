"""Segment selection: choosing the pieces of ranked records by utility per token, within a token limit."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import repeat
from math import fsum

from msgspec import Struct, field
from msgspec.structs import replace

from ctwm_gym.memory import rendering
from ctwm_gym.memory.budget import Budget
from ctwm_gym.memory.kind import KINDS
from ctwm_gym.memory.records import Candidate, Piece
from ctwm_gym.memory.terms import get_terms
from ctwm_gym.tokens import TokenCounter

MIN_RECORD_TOKENS = 3
"""The cost of the shortest record, such as " a>b"."""
_MAX_SKIPPED_PIECES = 48
"""Selection stops after this many consecutive pieces exceed the remaining tokens."""
_TIE_TOLERANCE = 0.999
"""A value within this ratio of the queue's best counts as a tie, which absorbs rounding errors."""
_MAX_CACHED_RECORDS = 1024
_ZEROS = repeat(0.0)
_UNMATCHED_UTILITY = 0.1
"""The relevance of a sentence without a cue term. A cue term that only one sentence has adds 1."""
_TOKEN_UTILITY = 0.1
"""The utility of a token whose retriever gives none. Utility is then proportional to length, so that a short record
does not displace a long one of a higher rank."""
_QueueEntry = tuple[float, int, int]
"""A piece's negated value, its record's rank, and its index in the record."""


class PieceCostCache:
    """The token counts of lists of pieces, by list identity. A retriever returns the same list at many steps."""

    def __init__(self) -> None:
        self._cached: dict[int, tuple[Sequence[Piece], TokenCounter, list[int]]] = {}

    def __reduce__(self) -> tuple[type[PieceCostCache], tuple[()]]:
        return PieceCostCache, ()  # Object ids are invalid in a copy.

    def get_costs(self, pieces: Sequence[Piece], count: TokenCounter) -> list[int]:
        """Return each piece's token count, without its surrounding whitespace."""
        cached = self._cached.get(id(pieces))
        if cached is None or cached[1] is not count:
            if len(self._cached) >= _MAX_CACHED_RECORDS:
                self._cached.clear()
            costs = [
                count((each.text.rstrip(" ") if each.is_frame else each.text.strip()) + each.close) for each in pieces
            ]
            cached = self._cached[id(pieces)] = pieces, count, costs
        return cached[2]


class AllocationRequest(Struct, gc=False):
    """The input of an allocation."""

    candidates: Sequence[Candidate]
    max_tokens: int
    """The tokens available to records: the budget, minus the header and the summary's reservation."""
    budget: Budget
    encoding: str
    tau: float = 1.0
    cue: str = ""
    piece_costs: PieceCostCache = field(default_factory=PieceCostCache)
    limit: int = 0
    """The tokens available to the whole block, header included, if it needs no summary."""
    has_summary: bool = False
    """Whether a tail summary follows the records, and gets the tokens that they leave."""


def select_segments(request: AllocationRequest, weights: Sequence[float]) -> dict[int, Candidate]:
    """Select pieces in order of weight x utility / tokens. Returns the candidates to render, by rank.

    A piece's utility is that of its keys which no selected piece covers. Its tokens include what must be rendered
    with it and is not yet selected: its ancestors, its record's label and its heading.
    """
    remaining_tokens, budget, encoding = request.max_tokens, request.budget, request.encoding
    candidates = [each if each.pieces else _segment(each, request) for each in request.candidates[: len(weights)]]
    if (
        not any(each.pieces for each in candidates)
        and budget.count(rendering.render_records(candidates, encoding)) <= remaining_tokens
    ):
        return dict(enumerate(candidates))
    items = [_SegmentedRecord(each, rank, weights[rank], request) for rank, each in enumerate(candidates)]
    covered_keys: set[Hashable] = set()
    headings, last_heading = {""}, ""
    # Lazy greedy: a value only decreases until an ancestor is selected, so it is recomputed at the queue's head.
    queue = [entry for item in items for entry in item.score_descendants(-1)]
    heapify(queue)
    skipped_count = 0
    while queue and remaining_tokens >= MIN_RECORD_TOKENS and skipped_count < _MAX_SKIPPED_PIECES:
        _, rank, index = entry = heappop(queue)
        item = items[rank]
        if item.queued[index] is not entry or index in item.selected:  # The entry is stale.
            continue
        indexes, keys, cost = item.get_dependencies(index)
        if item.heading not in headings:
            cost += item.count_heading_tokens(last_heading, budget)
        if cost > remaining_tokens:
            skipped_count += 1
            continue
        # Set order differs between processes, and fsum does not depend on order.
        value = item.weight * fsum(map(item.utilities.get, keys - covered_keys, _ZEROS)) / (cost or 1)
        if value <= 0:
            continue
        if queue and value < -queue[0][0] * _TIE_TOLERANCE:
            entry = item.queued[index] = -value, rank, index
            heappush(queue, entry)
            continue
        remaining_tokens, skipped_count = remaining_tokens - cost, 0
        covered_keys |= keys
        headings.add(item.heading)
        last_heading = item.heading or last_heading
        root_index = indexes[-1] if item.selected else -1
        item.selected.update(indexes)
        if root_index != index or item.pieces[index].close:
            for entry in item.score_descendants(root_index):
                heappush(queue, entry)
    return {rank: item.to_candidate() for rank, item in enumerate(items) if item.selected}


def with_all_pieces(candidate: Candidate) -> Candidate:
    """Return the candidate with all its pieces as its excerpt."""
    return _with_pieces(candidate, range(len(candidate.pieces))) if candidate.pieces else candidate


class _SegmentedRecord:
    """One candidate's pieces and their token costs. An indivisible record is a single piece."""

    def __init__(self, candidate: Candidate, rank: int, weight: float, request: AllocationRequest) -> None:
        record, budget, encoding = candidate.record, request.budget, request.encoding
        self.candidate, self.rank, self.weight = candidate, rank, weight
        self.heading = rendering.render_heading(record, encoding)
        self.selected: set[int] = set()
        self.queued: dict[int, _QueueEntry] = {}
        self.utilities: Mapping[Hashable, float]
        if candidate.pieces:
            self.pieces, self.utilities = candidate.pieces, candidate.worth or {}
            label = rendering.render_body(replace(candidate, record=replace(record, excerpt="")), encoding).rstrip(" ")
            self.costs = request.piece_costs.get_costs(self.pieces, budget.count)
            self.gains = [sum(map(self.utilities.get, piece.tells, _ZEROS)) for piece in self.pieces]
            self.final_marker_cost = budget.count("....") - budget.count(".")
        else:
            label = rendering.render_body(candidate, encoding)
            self.costs, self.gains = [0], [budget.count(label) * _TOKEN_UTILITY]
            self.pieces, self.utilities = [Piece("", (record,), is_field=True)], {record: self.gains[0]}
        self.label, self.label_cost = label, budget.count(label)

    def count_heading_tokens(self, previous_heading: str, budget: Budget) -> int:
        """Return the tokens that the record's heading adds after `previous_heading`."""
        kind = KINDS[self.candidate.record.kind]
        return budget.count(kind.attach_heading(self.heading, previous_heading, self.label)) - self.label_cost

    def score_descendants(self, root: int) -> list[_QueueEntry]:
        """Return an upper bound on the value of each descendant of the piece `root`, or of every piece for -1."""
        pieces, selected, entries = self.pieces, self.selected, []
        path_totals = {root: (0.0, 0 if selected else self.label_cost)}
        for index in range(root + 1, len(pieces)):
            piece = pieces[index]
            if piece.parent < root:
                break
            if index in selected:
                path_totals[index] = 0.0, 0
                continue
            gain, cost = path_totals[piece.parent]
            gain, cost = path_totals[index] = gain + self.gains[index], cost + self.costs[index]
            if gain and not piece.is_frame:
                self.queued[index] = entry = -self.weight * gain / (cost or 1), self.rank, index
                entries.append(entry)
        return entries

    def get_dependencies(self, index: int) -> tuple[list[int], set[Hashable], int]:
        """Return the indexes of a piece and its unselected ancestors, innermost first, with their keys and cost."""
        piece, selected = self.pieces[index], self.selected
        indexes, keys, cost = [index], set(piece.tells), self.costs[index]
        if not selected:
            cost += self.label_cost
        if not piece.is_field:
            # An omission marker precedes each run of pieces. A line break costs a token, but a space does not.
            cost += (index > 0 and index - 1 not in selected) - (index + 1 in selected)
            cost += bool(selected) and piece.text[-1:] == "\n"
            # The first piece adds a final marker, and the record's last piece removes it.
            cost += self.final_marker_cost * ((not selected) - (index == len(self.pieces) - 1))
        while piece.parent >= 0 and piece.parent not in selected:
            indexes.append(piece.parent)
            cost += self.costs[piece.parent]
            piece = self.pieces[piece.parent]
            keys.update(piece.tells)
        return indexes, keys, cost

    def to_candidate(self) -> Candidate:
        return _with_pieces(self.candidate, sorted(self.selected)) if self.candidate.pieces else self.candidate


def _with_pieces(candidate: Candidate, indexes: Sequence[int]) -> Candidate:
    record = candidate.record
    kind = KINDS[record.kind]
    excerpt = kind.excerpt(candidate.pieces, indexes)
    if excerpt == kind.text(record).strip():
        return candidate
    return replace(candidate, record=replace(record, excerpt=excerpt))


def _segment(candidate: Candidate, request: AllocationRequest) -> Candidate:
    """Segment a candidate that has no pieces and cannot fit whole.

    A piece's utility grows with its length and its rare cue terms. That guess is too weak to cut a record that fits.
    """
    if candidate.record.fact is None:  # A transition is indivisible, so it need not be counted here.
        return candidate
    count = request.budget.count
    if count(rendering.render_body(candidate, request.encoding)) <= request.max_tokens:
        return candidate
    pieces = KINDS[candidate.record.kind].pieces(candidate.record)
    if len(pieces) < 2:
        return candidate
    cue_terms = get_terms(request.cue)
    matches = [get_terms(piece.text) & cue_terms for piece in pieces]
    frequencies = Counter(term for piece_terms in matches for term in piece_terms)
    scores = [
        _UNMATCHED_UTILITY + sum(1 / frequencies[term] for term in sorted(piece_terms)) for piece_terms in matches
    ]
    best = max(1, *scores)
    utilities = {
        piece.tells[0]: score / best * count(piece.text) * _TOKEN_UTILITY
        for piece, score in zip(pieces, scores, strict=True)
    }
    return replace(candidate, pieces=pieces, worth=utilities)
