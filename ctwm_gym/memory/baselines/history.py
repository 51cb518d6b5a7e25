"""Full History, Sliding Window and observation masking: the steps in order, including repeats and superseded facts."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from ctwm_gym.errors import InputError, check_choice, check_count
from ctwm_gym.memory import rendering
from ctwm_gym.memory.budget import UNBOUNDED, Budget, mark_rendered, render_within_budget
from ctwm_gym.memory.ctwm.steps.kind import keep_action, truncate_step
from ctwm_gym.memory.kind import KINDS
from ctwm_gym.memory.policy import Policy
from ctwm_gym.memory.records import NOTHING, STEP, Candidate, Recall, Record
from ctwm_gym.percept import Percept
from ctwm_gym.token_cache import get_uncached_counter
from ctwm_gym.tokens import TokenCounter, count_joined

_WORD_START = re.compile(r"(?<=\s)\S|(?<=,)\S|[^\x00-\x7f]")
_MAX_CHARACTERS_PER_TOKEN = 16
"""Text with more characters per available token is rejected without counting its tokens."""


class _SavedCandidate(msgspec.Struct):
    record: Record
    step: int
    reward: float = 0.0
    ended: bool = False


class History(Policy):
    """Shows the most recent steps, oldest first. Under a budget the oldest text is truncated.

    Args:
        window: The maximum number of stored steps. None is no limit.
        observations: The number of recent steps that show their observation. Older steps show only their action.
            None shows all observations.
        encoding: "compact", "plain" or "verbose".
    """

    def __init__(
        self, *, window: int | None = None, observations: int | None = None, encoding: str = "compact"
    ) -> None:
        self.window = None if window is None else check_count("window", window, minimum=1)
        self.observations = None if observations is None else check_count("observations", observations)
        self.encoding = check_choice("encoding", encoding, rendering.ENCODINGS)
        self._is_full = window is None and observations is None
        if self._is_full:
            self.least_default_budget = UNBOUNDED

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._steps: deque[list[Candidate]] = deque(maxlen=self.window)
        self._cached_block = NOTHING
        self._cached_step_count = 0

    def observe(self, action: str | None, percept: Percept) -> None:
        store = self.store
        store.observe(action, percept)
        reward, ended = (percept.reward, percept.terminated) if percept.raw else (0.0, False)
        self._steps.append([Candidate(record, 0.0, 1, store.step, 0, reward, ended) for record in store.written])
        while self.window and store.entries:
            oldest = next(iter(store.entries.values()))
            if oldest.step > store.step - self.window:
                break
            store.forget(oldest)

    def recall(self, percept: Percept, budget: Budget) -> Recall:
        if self._is_full and budget.tokens == UNBOUNDED:
            block = self._render_all(percept, budget)
            return mark_rendered(block, budget) if block.text else NOTHING
        return render_within_budget(budget, lambda max_tokens: self._render_latest(percept, max_tokens, budget))

    def held(self) -> Collection[Record]:
        return {candidate.record for step in self._steps for candidate in step}

    def dump(self) -> dict[str, Any]:
        steps = [
            [_SavedCandidate(each.record, each.step, each.reward, each.ended) for each in step] for step in self._steps
        ]
        return super().dump() | {"steps": steps}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        for step in msgspec.convert(saved["steps"], list[list[_SavedCandidate]]):
            self._steps.append([Candidate(each.record, 0.0, 1, each.step, 0, each.reward, each.ended) for each in step])
        step_count = self.store.step + 1
        if len(self._steps) < min(step_count, self.window or step_count):
            raise InputError(
                f"it has only the last {len(self._steps)} of {step_count} steps. "
                f"Load it into a sliding window with window={len(self._steps)}."
            )

    def _get_current(self, percept: Percept) -> Candidate | None:
        """Return the record of the current observation, if there is one. Only its action is rendered."""
        last = self._steps[-1][-1:] if percept.raw and self._steps else []
        return last[0] if last and last[0].record.kind == STEP else None

    def _get_last_action(self, percept: Percept) -> Candidate | None:
        current = self._get_current(percept)
        record = current and keep_action(current.record, is_current=True)
        return Candidate(record) if record else None

    def _iter_newest_first(self, percept: Percept) -> Iterator[Candidate]:
        current = self._get_current(percept)
        for age, step in enumerate(reversed(self._steps)):
            is_masked = self.observations is not None and age > self.observations
            for candidate in reversed(step):
                if candidate is not current and (shown := _mask_observation(candidate) if is_masked else candidate):
                    yield shown

    def _render_latest(self, percept: Percept, max_tokens: int, budget: Budget) -> tuple[str, list[Record]]:
        """Render as many of the most recent records as fit, preceded by a suffix of the next older one."""
        max_tokens -= budget.count(rendering.HEADER)
        last_action = self._get_last_action(percept)
        action = rendering.render_body(last_action, "compact") if last_action else ""
        if last_action and budget.count(action) > max_tokens:
            action = truncate_step(
                last_action.record, lambda text: budget.count(f"\n{text}") <= max_tokens, keep_end=True, is_current=True
            )
            return action and f"{rendering.HEADER}\n{action}", []
        max_tokens -= budget.count(action)
        kept: list[Candidate] = []
        for candidate in self._iter_newest_first(percept):
            # A record's text depends on its predecessor, so the oldest kept record is counted again.
            max_tokens -= (
                budget.count(rendering.render_record(kept[-1], candidate.record, self.encoding)) if kept else 0
            )
            first = rendering.render_record(candidate, None, self.encoding)
            if len(first) > max_tokens * _MAX_CHARACTERS_PER_TOKEN or budget.count(first) > max_tokens:
                kept += self._truncate(candidate, max_tokens, budget)
                break
            kept.append(candidate)
        kept.reverse()
        text = rendering.render_records(kept, self.encoding) + action
        return text and rendering.HEADER + text, [candidate.record for candidate in kept]

    def _truncate(self, candidate: Candidate, max_tokens: int, budget: Budget) -> list[Candidate]:
        def with_excerpt(excerpt: str) -> Candidate:
            return replace(candidate, record=replace(candidate.record, excerpt=excerpt))

        def count_tokens(excerpt: str) -> int:
            return budget.count(rendering.render_record(with_excerpt(excerpt), None, self.encoding))

        record = candidate.record
        if record.kind == STEP:
            suffix = truncate_step(record, lambda excerpt: count_tokens(excerpt) <= max_tokens, keep_end=True)
        else:
            suffix = _fit_suffix(KINDS[record.kind].text(record), max_tokens, count_tokens)
        return [with_excerpt(suffix)] if suffix else []

    def _render_all(self, percept: Percept, budget: Budget) -> Recall:
        """Render all steps. Only the new ones are rendered and counted, and the rest is cached."""
        current = self._get_current(percept)
        completed_count = len(self._steps) - (current is not None)
        candidates = [each for index in range(self._cached_step_count, completed_count) for each in self._steps[index]]
        self._cached_step_count = max(completed_count, self._cached_step_count)
        self._cached_block = self._extend_block(self._cached_block, candidates, "", budget)
        rest = self._steps[-1][:-1] if current else []
        last_action = self._get_last_action(percept)
        action = rendering.render_body(last_action, "compact") if last_action else ""
        return self._extend_block(self._cached_block, rest, action, budget)

    def _extend_block(self, block: Recall, candidates: list[Candidate], action: str, budget: Budget) -> Recall:
        if not candidates and not action:
            return block
        shown = tuple(candidate.record for candidate in candidates)
        predecessors = (block.shown[-1] if block.shown else None, *shown)
        added = "" if block.text else rendering.HEADER
        added += "".join(
            rendering.render_record(each, last, self.encoding)
            for each, last in zip(candidates, predecessors, strict=False)
        )
        added += action
        tokens = count_joined(get_uncached_counter(budget.count), block.text, block.tokens, added, budget.count(added))
        return Recall(block.text + added, tokens, block.shown + shown)


class FullHistory(History):
    """Shows every step so far. It has no budget unless it is given one."""

    def __init__(self, *, encoding: str = "compact") -> None:
        super().__init__(encoding=encoding)


class SlidingWindow(History):
    """Shows the latest steps, as many as fit."""

    def __init__(self, *, window: int | None = 100, encoding: str = "compact") -> None:
        super().__init__(window=window, encoding=encoding)


class ObservationMasking(History):
    """Shows the latest few steps whole, and only the actions of the steps before them."""

    def __init__(self, *, observations: int | None = 3, encoding: str = "compact") -> None:
        super().__init__(observations=observations, encoding=encoding)


def _mask_observation(candidate: Candidate) -> Candidate | None:
    record = KINDS[candidate.record.kind].without_observation(candidate.record)
    return None if record is None else replace(candidate, record=record)


def _fit_suffix(text: str, max_tokens: int, count: TokenCounter) -> str:
    """Return "..." and the longest suffix of `text` that starts at a word and fits in `max_tokens`."""
    text = text[-max(max_tokens, 1) * _MAX_CHARACTERS_PER_TOKEN :]
    starts = [match.start() for match in _WORD_START.finditer(text)]
    index = bisect_left(starts, True, key=lambda start: count(f"... {text[start:]}") <= max_tokens)
    return f"... {text[starts[index] :]}" if index < len(starts) else ""
