"""The statistics and decision rules that several studies share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean

from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.judging import JUDGED_ACCURACY
from ctwm_gym.experiments.statistics import Estimate, by_unit, estimate_difference, estimate_mean
from ctwm_gym.experiments.studies._findings import Cell, Claim, Ruling, Table

_SUCCESS_METRICS = ("success", "key_sentence_recall", "evidence_recall", JUDGED_ACCURACY)
SOURCES_NOTE = (
    "No figure was checked against the paper itself. [1] is from our main summary of it. [2] is from a blog's summary "
    'that quotes its Tables 1 and 3 to 5, "CTWM: Heavy-Tailed Memory Traces in Long-Horizon Agents" (2026-10-03).'
)


class PairedMetric:
    """A metric of two cells, by unit, over the units that both finished."""

    def __init__(self, treatment: list[Episode], baseline: list[Episode], metric: str) -> None:
        baseline_values = by_unit(baseline, metric)
        self.treatment = {unit: value for unit, value in by_unit(treatment, metric).items() if unit in baseline_values}
        self.baseline = {unit: baseline_values[unit] for unit in self.treatment}
        self.totals = sum(self.treatment.values()), sum(self.baseline.values())
        self.reduction = 1 - self.totals[0] / self.totals[1] if self.totals[1] else None
        self.difference = estimate_difference(treatment, baseline, metric, successes=metric in _SUCCESS_METRICS)

    def has_reduction(self, share: float) -> bool | None:
        return None if self.reduction is None else self.reduction >= share

    def is_non_inferior(self, margin: float) -> bool | None:
        """Whether the interval rules out a loss of more than `margin`. None if inconclusive."""
        difference = self.difference
        if difference is None or difference.low is None or difference.high is None:
            return None
        return True if difference.low >= -margin else False if difference.high < 0 else None

    def format_means(self, digits: int = 3) -> str:
        if not self.treatment:
            return "no pair was measured"
        return f"{fmean(self.treatment.values()):,.{digits}f} against {fmean(self.baseline.values()):,.{digits}f}"

    def format_with_interval(self) -> str:
        if self.difference is None or self.difference.low is None:
            return self.format_means()
        return f"{self.format_means()} (difference {self.difference.low:+z.3f} to {self.difference.high:+z.3f})"

    def format_with_reduction(self, digits: int = 1) -> str:
        if self.reduction is None:
            return self.format_means(digits)
        return f"{self.format_means(digits)} ({abs(self.reduction):.1%} {'lower' if self.reduction >= 0 else 'higher'})"


def estimate_metric(episodes: Sequence[Episode], metric: str) -> Estimate | None:
    return estimate_mean(episodes, metric, successes=metric in _SUCCESS_METRICS)


def compute_mean(episodes: Iterable[Episode], metric: str) -> float | None:
    values = by_unit(episodes, metric).values()
    return fmean(values) if values else None


def require_all(values: Iterable[float | None]) -> list[float]:
    """Return `values`, or an empty list if any is None, since a rule needs all of them."""
    all_values = list(values)
    return [] if None in all_values else [value for value in all_values if value is not None]


def is_increasing(values: Sequence[float]) -> bool | None:
    return all(left < right for left, right in pairwise(values)) if len(values) > 1 else None


def format_range(values: Sequence[float]) -> str:
    return f"{min(values):z.3f} to {max(values):z.3f}" if values else "not measured"


def make_reduction_claim(
    claim: str, paper: str, pair: PairedMetric, *, lacks_model: bool = False, suffix: str = ""
) -> Claim:
    """Claim that the treatment is lower than the baseline. `suffix` is appended to the measured value."""
    is_lower = None if pair.difference is None or pair.difference.high is None else pair.difference.high < 0
    rule = "The 95% interval of the paired difference lies below 0."
    return Claim(claim, paper, pair.format_with_interval() + suffix, rule, Ruling.of(is_lower, lacks_model=lacks_model))


def make_metric_table[Key: tuple[Cell, ...]](
    title: str,
    header: list[str],
    rows: Mapping[Key, list[Episode]],
    metrics: Mapping[str, str],
    summarize: Callable[[list[Episode], str], Cell] = compute_mean,
) -> Table:
    """Each row has its key under `header`, then a summary of its episodes for each of `metrics`, by column name."""
    cells = [[*key, *(summarize(episodes, metric) for metric in metrics.values())] for key, episodes in rows.items()]
    return Table(title, [*header, *metrics], cells)
