"""CTWM with a stable prefix, which a provider's prefix cache bills at a fraction of the price.

The memory is one excerpt of the early steps, followed by all later steps whole. A new step is appended while the
budget allows. On overflow, a new excerpt of all steps replaces everything, and leaves part of the budget free.
So nothing after the excerpt is ever omitted: a later result or correction of something in it is always shown.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field

from ctwm_gym.errors import InputError
from ctwm_gym.memory import rendering
from ctwm_gym.memory.budget import Budget, render_within_budget
from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, Indices, StepHistory
from ctwm_gym.memory.ctwm.steps.kind import keep_action, truncate_step
from ctwm_gym.memory.ctwm.steps.parts import Role, get_tool_name
from ctwm_gym.memory.ctwm.steps.pool import CandidatePool, merge_sorted
from ctwm_gym.memory.ctwm.steps.selection import select_segments
from ctwm_gym.memory.ctwm.steps.utility import Utilities, compute_utilities
from ctwm_gym.memory.policy import Policy
from ctwm_gym.memory.records import STEP, Candidate, Group, Recall, Record
from ctwm_gym.percept import Fact, Percept, slice_parts
from ctwm_gym.token_cache import get_uncached_counter
from ctwm_gym.tokens import TokenCounter

_FILL_THRESHOLD, _FILL_SHARE, _EXCESS_FILL_SHARE = 2048, 0.68, 0.4
"""An excerpt fills the first share of the budget up to the threshold, and the second share of the excess."""
_CACHED_PRICE = 0.1
"""The assumed price of a cached token, relative to an uncached one."""
_COST_TOLERANCE = 0.01
"""The share by which a new excerpt may raise the cost so far above that of the full history."""
_MIN_CREDIT = 1024
"""An excerpt may have this many tokens whatever it costs, or the first ones at a small budget would be almost empty."""
_USER_SHARE = 1 / 4
"""Of the budget, at most, for the user's messages. Their requests and prohibitions are selected in addition."""
_USER_UTILITY = 1000.0
_ACTION_SHARE = 1 / 8
"""Of the budget, for the current action, if more would cause an overflow."""
_MAX_SUMMARY_NAMES = 4


class PrefixState[T](Struct):
    """All the state of a `StablePrefix`.

    Attributes:
        steps: The steps. The last is the current one, which the reader sees elsewhere.
        token_totals: For each step index, the tokens of all earlier steps when they are whole.
        excerpt: The rendered excerpt of the steps before `first_whole_step`, if there are any.
        credit: The cost saved so far relative to the full history, in uncached tokens.
    """

    steps: list[Fact] = field(default_factory=list)
    token_totals: list[int] = field(default_factory=list)
    excerpt: list[T] = field(default_factory=list)
    excerpt_tokens: int = 0
    first_whole_step: int = 0
    credit: float = 0.0

    @property
    def token_count(self) -> int:
        """The tokens of the excerpt and of the whole steps, without the current one."""
        return self.excerpt_tokens + self.token_totals[-1] - self.token_totals[self.first_whole_step]


class StablePrefix[T]:
    """Decides which steps are whole and what the excerpt contains.

    Args:
        count_tokens: The token counter.
        render: Renders segments of the steps before the current one, and returns the result with its token count.
        state: The state to continue from.
    """

    def __init__(
        self,
        count_tokens: TokenCounter,
        render: Callable[[StepHistory, Indices], tuple[list[T], int]],
        state: PrefixState[T] | None = None,
    ) -> None:
        self.state: PrefixState[T] = state or PrefixState()
        self._render = render
        self._history = StepHistory(count_tokens)
        self._pool = CandidatePool(self._history)

    def append_step(self, step: Fact, previous_tokens: int) -> None:
        """Make `step` the current step. The previous one becomes a whole step of `previous_tokens` tokens."""
        state = self.state
        previous_total = state.token_totals[-1] if state.steps else 0
        state.steps.append(step)
        state.token_totals.append(previous_total + previous_tokens)
        state.credit += _CACHED_PRICE * (state.token_totals[-1] - state.token_count)
        state.credit += _COST_TOLERANCE * (_CACHED_PRICE * previous_total + previous_tokens)

    def fit_budget(self, max_tokens: int) -> None:
        """If the memory exceeds `max_tokens`, replace it with an excerpt that costs no more than has been saved."""
        state = self.state
        if state.token_totals[-1] <= max_tokens:
            state.excerpt, state.excerpt_tokens, state.first_whole_step = [], 0, 0
        if state.token_count <= max_tokens:
            return
        history = self._update_history()
        user_indices = _find_user_segments(history, int(_USER_SHARE * max_tokens))
        indices = self._pool.get_candidates(max_tokens)
        indices = merge_sorted(indices[indices < history.step_starts[-2]], user_indices)
        utilities = compute_utilities(history, indices, long_horizon=True)
        user_costs = history.segments["cost"][user_indices]
        utilities.segment_values[indices.searchsorted(user_indices)] += _USER_UTILITY * user_costs

        state.credit += _CACHED_PRICE * state.token_count
        excess = max(max_tokens - _FILL_THRESHOLD, 0)
        fill_tokens = _FILL_SHARE * (max_tokens - excess) + _EXCESS_FILL_SHARE * excess
        # The first message costs nothing more if it stays whole.
        first_tokens = state.token_totals[1] * (state.token_totals[1] <= _USER_SHARE * max_tokens)
        affordable_tokens = max(first_tokens + max(state.credit, _MIN_CREDIT), int(user_costs.sum()))
        self._select_excerpt(utilities, int(min(fill_tokens, affordable_tokens)), int(fill_tokens + max_tokens) // 2)
        state.credit -= state.excerpt_tokens - (1 - _CACHED_PRICE) * first_tokens

    def select_user_messages(self, max_tokens: int) -> None:
        """Replace the memory with an excerpt of only the user's messages, within their share of `max_tokens`."""
        user_tokens = int(_USER_SHARE * max_tokens)
        indices = _find_user_segments(self._update_history(), user_tokens)
        values = np.full(len(indices), _USER_UTILITY, np.float32)
        self._select_excerpt(Utilities(indices, values, values, NO_INDICES, values[:0]), user_tokens, max_tokens)

    def _update_history(self) -> StepHistory:
        """Segment the new steps. A history that never overflows does not need that."""
        for step in self.state.steps[len(self._history.steps) :]:
            self._history.append(step.action, step.text, slice_parts(step.text, step.parts), step.reward)
            self._pool.update()
        return self._history

    def _select_excerpt(self, utilities: Utilities, target_tokens: int, max_tokens: int) -> None:
        """Select about `target_tokens`, and fewer if the rendered excerpt exceeds `max_tokens`."""
        history, state = self._history, self.state
        visible = np.arange(*history.step_starts[-2:], dtype=np.int32)
        state.first_whole_step = len(state.steps) - 1
        while True:
            indices = np.sort(select_segments(history, utilities, target_tokens, visible=visible))
            state.excerpt, state.excerpt_tokens = self._render(history, indices)
            if state.excerpt_tokens <= max_tokens or not target_tokens:
                return
            # Few segments can be over the limit if the renderer adds to them, as with a message's images.
            target_tokens = min(target_tokens, 2 * int(history.segments["cost"][indices].sum()) + 8 * len(indices))
            target_tokens = target_tokens * max_tokens // state.excerpt_tokens


def summarize_steps(history: StepHistory, step_indices: list[int]) -> str:
    """Return the tail summary of omitted steps, as a line: their number, and the latest tools that they called."""
    parts = (part for index in reversed(step_indices) for part in history.steps[index].parts)
    names = dict.fromkeys(get_tool_name(part.text) for part in parts if part.role == Role.CALL)
    group = Group("omitted", len(step_indices), tuple(filter(None, names))[:_MAX_SUMMARY_NAMES])
    return "\n" + rendering.render_summary([group], None).lstrip() if step_indices else ""


def _find_user_segments(history: StepHistory, max_tokens: int) -> Indices:
    """Return the sorted segments of the user's messages within `max_tokens`: the latest, the first, then backwards."""
    parts, segments = history.parts, history.segments
    rows = np.flatnonzero(parts["is_from_user"] & (parts["step"] < len(history.steps) - 1)).tolist()
    ordered_rows = dict.fromkeys([*rows[-1:], *rows[:1], *rows[: -max_tokens - 1 : -1]])
    ranges = [np.arange(parts["start"][row], parts["end"][row], dtype=np.int32) for row in ordered_rows]
    indices = np.concatenate([NO_INDICES, *ranges])
    indices = indices[~segments["is_obsolete"][indices]]
    return np.asarray(np.sort(indices[segments["cost"][indices].cumsum() <= max_tokens]))


class _Line(Struct, array_like=True):
    """The text of a step with its record, or the tail summary."""

    text: str
    record: Record | None = None


class StableCTWM(Policy):
    """CTWM for text observations, with a memory text that mostly grows at its end, so that a provider can cache it."""

    has_stable_prefix = True
    """Makes `ReActPrompt` put the memory before the observation."""

    def reset(self, seed: int) -> None:
        self._state: PrefixState[_Line] = PrefixState()
        self._prefix: StablePrefix[_Line] | None = None
        self._pending: list[Fact] = []
        """The steps since the last `recall`. They wait for it, since only a budget has the token counter."""

    def observe(self, action: str | None, percept: Percept) -> None:
        if not percept.raw:
            raise InputError(
                "stable_prefix=True requires an environment with plain text observations, but this one provides "
                'info["percept"]. Omit stable_prefix.'
            )
        step = Fact(percept.cue or "", kind=STEP, action=action, reward=percept.reward, parts=percept.parts)
        self._pending.append(step)

    def recall(self, percept: Percept, budget: Budget) -> Recall:
        self._count_tokens = get_uncached_counter(budget.count)
        prefix = self._prefix = self._prefix or StablePrefix(self._count_tokens, self._render_excerpt, self._state)
        steps = self._state.steps
        for step in self._pending:
            prefix.append_step(step, self._count_tokens(self._render_step(len(steps) - 1).text) if steps else 0)
        self._pending = []
        return render_within_budget(budget, lambda max_tokens: self._render_memory(prefix, max_tokens))

    def dump(self) -> dict[str, Any]:
        return {"state": self._state, "pending": self._pending}

    def restore(self, saved: dict[str, Any]) -> None:
        self._state = msgspec.convert(saved["state"], PrefixState[_Line])
        self._pending = msgspec.convert(saved["pending"], list[Fact])

    def _render_memory(self, prefix: StablePrefix[_Line], max_tokens: int) -> tuple[str, list[Record]]:
        state, count_tokens = self._state, self._count_tokens
        max_tokens -= count_tokens(rendering.HEADER)
        record = keep_action(Record("", fact=state.steps[-1]), is_current=True)
        action = rendering.render_body(Candidate(record), "compact") if record else ""
        limit = max(_ACTION_SHARE * max_tokens, max_tokens - state.token_count)
        if record and count_tokens(action) > limit:
            action = truncate_step(record, lambda text: count_tokens(text) < limit, keep_end=False, is_current=True)
            action = action and f"\n{action}"
        prefix.fit_budget(max(max_tokens - count_tokens(action), 0))
        lines = [*state.excerpt, *map(self._render_step, range(state.first_whole_step, len(state.steps) - 1))]
        text = "".join(line.text for line in lines) + action
        return text and rendering.HEADER + text, [line.record for line in lines if line.record]

    def _render_step(self, step_index: int, excerpt: str | None = None) -> _Line:
        record = Record("", fact=self._state.steps[step_index], excerpt=excerpt)
        return _Line(rendering.render_body(Candidate(record, step=step_index), "compact"), record)

    def _render_excerpt(self, history: StepHistory, indices: Indices) -> tuple[list[_Line], int]:
        texts = history.render_steps(indices)
        summary = summarize_steps(history, [index for index in range(len(history.steps) - 1) if index not in texts])
        lines = [*(self._render_step(index, text) for index, text in texts.items()), _Line(summary)]
        return lines, self._count_tokens("".join(line.text for line in lines))
