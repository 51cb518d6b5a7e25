"""A token limit, and the rendering of a block within it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ctwm_gym.memory.records import NOTHING, Recall, Record
from ctwm_gym.tokens import TokenCounter, estimate_tokens

UNBOUNDED = 2**62


@dataclass(eq=False)
class Budget:
    """A limit in tokens, with the counter that measures it.

    Attributes:
        tokens: The maximum number of tokens that a policy may write.
        count: Returns the number of tokens in a text.
    """

    tokens: int
    count: TokenCounter = estimate_tokens

    def less(self, tokens: int) -> Budget:
        """Return a budget that is smaller by `tokens`."""
        return Budget(max(self.tokens - tokens, 0), self.count)


def mark_rendered(recall: Recall, budget: Budget) -> Recall:
    """Record that the `tokens` and `shown` of `recall` are exact, so that the driver need not count and parse it.

    The mark is no field, so a modified copy does not have it.
    """
    vars(recall)["counter"] = budget.count
    return recall


def is_rendered_within(recall: Recall, budget: Budget) -> bool:
    """Return whether `mark_rendered` marked `recall` for the counter of `budget`, and it fits."""
    return getattr(recall, "counter", None) is budget.count and recall.tokens <= budget.tokens


def render_within_budget(budget: Budget, render: Callable[[int], tuple[str, Sequence[Record]]]) -> Recall:
    """Call `render(max_tokens)` with decreasing limits until its text fits, since token counts are not additive."""
    max_tokens = budget.tokens
    while max_tokens > 0:
        text, shown = render(max_tokens)
        if not text:
            break
        tokens = budget.count(text)
        if tokens <= budget.tokens:
            return mark_rendered(Recall(text, tokens, tuple(shown)), budget)
        max_tokens -= tokens - budget.tokens
    return NOTHING
