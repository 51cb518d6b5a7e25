"""The conclusions that follow from a table of needed recall: the cheapest sufficient memory, and a reader's bounds."""

from collections.abc import Iterator, Mapping

from ctwm_gym.experiments.statistics import Estimate
from ctwm_gym.input_cost import INPUT_COST
from ctwm_gym.needs import NEEDED_RECALL
from ctwm_gym.reader import CEILING, FLOOR, READER_ACCURACY, READER_FAILURES

type Means = Mapping[str, Estimate]

_MIN_RECALL = 0.9
_MIN_MENTIONED_RECALL, _RECALL_TOLERANCE = 0.5, 0.03
"""If no memory is sufficient, those within the tolerance of the best are the closest, if it reaches the minimum."""
_MAX_COST = 0.95
"""A smaller saving is within the error of the cost model, which does not know a provider's chat template."""


def iter_conclusions(means_by_memory: Mapping[str, Means]) -> Iterator[str]:
    """Yield a sentence or two for each question that the metrics of these memories answer."""
    means_with_cost = {
        memory: means
        for memory, means in means_by_memory.items()
        if means.keys() >= {NEEDED_RECALL.name, INPUT_COST.name}
    }
    if means_with_cost:
        yield _recommend_memory(
            {memory: means for memory, means in means_with_cost.items() if memory not in (FLOOR, CEILING)}
        )
    floor, ceiling = (means_by_memory.get(label, {}).get(READER_ACCURACY.name) for label in (FLOOR, CEILING))
    if floor and ceiling:
        yield (
            f"Reader accuracy is {_format_share(floor)} with no memory, and {_format_share(ceiling)} with the full "
            "history. The closer these are, the less this reader can tell memories apart."
        )
    for memory, means in means_by_memory.items():
        if (failures := means.get(READER_FAILURES)) and failures.mean:
            yield f"{memory}: the server rejected {failures.mean:.1%} of the reader's requests, which count as wrong."


def _recommend_memory(means_by_memory: Mapping[str, Means]) -> str:
    recalls = {memory: means[NEEDED_RECALL.name] for memory, means in means_by_memory.items()}
    costs = {memory: means[INPUT_COST.name].mean for memory, means in means_by_memory.items()}
    cheaper = [memory for memory, cost in costs.items() if cost <= _MAX_COST]

    def describe_memory(memory: str) -> str:
        return f"{memory}, with {_format_share(recalls[memory])} at {costs[memory]:.2f} times the full history's cost"

    if sufficient := [memory for memory in cheaper if recalls[memory].mean >= _MIN_RECALL]:
        cheapest = min(sufficient, key=lambda memory: costs[memory])
        return f"The lowest bill with {_MIN_RECALL:.0%} needed recall or more is that of {describe_memory(cheapest)}."
    text = f"Keep the full history: no memory here cuts its input cost by {1 - _MAX_COST:.0%} or more"
    if not cheaper:
        return f"{text}."
    text += f" and has {_MIN_RECALL:.0%} needed recall."
    best_recall = max(recalls[memory].mean for memory in cheaper)
    if best_recall < _MIN_MENTIONED_RECALL:
        return text
    closest = [memory for memory in cheaper if recalls[memory].mean >= best_recall - _RECALL_TOLERANCE]
    return f"{text} The cheapest of the closest is {describe_memory(min(closest, key=lambda memory: costs[memory]))}."


def _format_share(share: Estimate) -> str:
    if share.low is None or share.high is None:
        return f"{share.mean:.0%}"
    return f"{share.mean:.0%} (95% interval {max(share.low, 0):.0%} to {min(share.high, 1):.0%})"
