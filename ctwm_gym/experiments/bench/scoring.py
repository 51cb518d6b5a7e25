"""Compute one suite's curves, paired differences and control check from its run."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from msgspec import Struct, field
from msgspec.structs import replace

from ctwm_gym.errors import InputError
from ctwm_gym.experiments.bench.settings import FEATURED_MEMORY, Setting
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.planner import parse_memories
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.statistics import Difference, Estimate, count_clusters, estimate_difference, estimate_mean
from ctwm_gym.memory.baselines.controls import CONTROLS
from ctwm_gym.suite import Metric

type _EpisodesByBudget = dict[int | None, list[Episode]]

TARGET_FRACTION = 0.9
NO_MEMORY = "none"
FULL_HISTORY = "full-history"
REFERENCE_MEMORIES = (FULL_HISTORY, NO_MEMORY, *CONTROLS)
SWEPT_CONTROL = "control-windows"
"""Its fragments are verbatim, so it may exceed the control limits. It runs at every budget, and must not win."""
MAX_RIVAL_GAIN = 0.95
"""Of the oracle's gain over no memory. From here on, a suite cannot show that a memory beats a simple rival."""
_INPUT_COST = "input_cost"
_TOKENS = Metric("memory_tokens", "memory tokens")
_MAX_CONTROL_FRACTION = 0.5
"""Of the unbounded score. Above it, most of the suite's score requires no memory."""
_MAX_CONTROL_GAIN = 0.2
"""Of the unbounded score's gain over no memory. Above it, the suite rewards false or shuffled text."""


class CurvePoint(Struct, frozen=True):
    """One memory at one budget.

    Attributes:
        memory: The memory's label.
        budget: Its token limit, or None for no limit.
        tokens: The mean number of memory tokens per decision.
        score: The suite's score, with its 95% interval.
        input_cost: The cost of the requests under a prefix cache, relative to the full history's, if it is measured.
    """

    memory: str
    budget: int | None
    tokens: float
    score: Estimate
    input_cost: float | None = None


class Curve(Struct, frozen=True):
    """One memory at each of a suite's budgets.

    Attributes:
        points: In ascending order of budget.
        mean: The score, averaged over the budgets.
        tokens_needed: The interpolated token count at which the curve reaches 90% of the unbounded score. It is an
            upper bound if the first point reaches it, and None if no point does.
        tokens_interval: The 95% interval of `tokens_needed`, or None with a single cluster. A bound is None if no
            budget reaches it. The lower bound is 0 if the first point may reach the target.
        differences: For a memory under test, its score minus each other memory's, at each budget.
        mean_differences: The same, averaged over the budgets.
    """

    points: tuple[CurvePoint, ...]
    mean: Estimate
    tokens_needed: float | None
    tokens_interval: tuple[float | None, float | None] | None
    differences: dict[str, tuple[Difference, ...]]
    mean_differences: dict[str, Difference]


class SuiteResult(Struct, frozen=True):
    """The results of one suite.

    Attributes:
        setting: The suite's configuration.
        metric: The metric used as its score.
        unit: The noun for one episode, such as "seed" or "question".
        units: The number of episodes per memory and budget.
        clusters: The number of independent clusters, such as tasks or floor plans, that the intervals are based on.
        data_digest: A hash of the data files, or None if there are none.
        curves: By memory label, with the memories under test first. The last is the control that runs at every budget.
        rivals: For each scored memory under test, the best built-in memory that is not a variant of it.
        simple_rival: The best built-in memory other than CTWM.
        oracle: The score of `setting.oracle`. No memory is expected to exceed it.
        has_gap: Whether `simple_rival` closes less than 95% of the distance from no memory to the oracle.
        reference_points: Full History, no memory and the controls at the largest budget, by name. Its JSON key is
            "yardsticks".
        unbounded: The best point of any built-in memory, including Full History with no budget.
        target: The score that equals 90% of the unbounded score.
        faults: The controls that win the suite or exceed their score limit. If there is one, the suite is at fault.
        unscored: The reason for each memory that has no score, by label.
        failed_episodes: The number of episodes that raised an exception or did not finish.
    """

    setting: Setting
    metric: Metric
    unit: str
    units: int
    clusters: int
    data_digest: str | None
    curves: dict[str, Curve]
    rivals: dict[str, str]
    simple_rival: str
    oracle: Estimate
    has_gap: bool
    reference_points: dict[str, CurvePoint] = field(name="yardsticks")
    unbounded: CurvePoint
    target: float
    faults: tuple[str, ...]
    unscored: dict[str, str]
    failed_episodes: int

    @property
    def is_headline(self) -> bool:
        """Whether memories get only raw observations, no control does well, and a gap to the oracle is left."""
        return not self.setting.has_parsed_facts and not self.faults and self.has_gap


def orient_score(metric: Metric, score: float) -> float:
    """Convert an error rate to an accuracy, or back. A higher-is-better score is returned unchanged."""
    return score if metric.higher_is_better else 1 - score


def interpolate_tokens(target: float, curve: Sequence[tuple[float, float]]) -> float | None:
    """Return the fewest tokens at which the piecewise linear (tokens, oriented score) curve reaches `target`."""
    points = sorted(curve)
    if points[0][1] >= target:
        return points[0][0]
    for (left_tokens, left_score), (right_tokens, right_score) in pairwise(points):
        if right_score >= target:
            return left_tokens + (right_tokens - left_tokens) * (target - left_score) / (right_score - left_score)
    return None


def estimate_tokens_interval(
    samples: Sequence[list[Episode]], unbounded: list[Episode], metric: Metric
) -> tuple[float | None, float | None] | None:
    """Return the token counts at which the confidence band of a curve's margin over the target crosses 0.

    `samples` has one list of episodes per budget. The target is estimated from the same units as the curve, so the
    margin is a paired difference, as in Fieller's interval.
    """
    targets = [
        replace(episode, metrics={metric.name: orient_score(metric, TARGET_FRACTION * orient_score(metric, score))})
        for episode in unbounded
        if (score := episode.scores.get(metric.name)) is not None
    ]
    lower_band, upper_band = [], []
    for sample in samples:
        margin, score_estimate = estimate_difference(sample, targets, metric.name), _estimate_mean(sample, metric)
        if margin is None or margin.low is None or margin.high is None:
            return None
        bounds = [margin.low, margin.high]
        if margin.low == margin.high:  # A success rate is uncertain even if every unit has the same margin.
            bounds = [
                margin.mean + (end or 0) - score_estimate.mean for end in (score_estimate.low, score_estimate.high)
            ]
        low, high = sorted(bound if metric.higher_is_better else -bound for bound in bounds)
        tokens = _estimate_mean(sample, _TOKENS).mean
        lower_band.append((tokens, low))
        upper_band.append((tokens, high))
    return 0 if min(upper_band)[1] >= 0 else interpolate_tokens(0, upper_band), interpolate_tokens(0, lower_band)


def exceeds_control_limit(control: float, no_memory: float, unbounded: float) -> bool:
    """Return whether a control's oriented score is too high for a suite that measures memory."""
    exceeds_gain = control - no_memory > _MAX_CONTROL_GAIN * (unbounded - no_memory)
    return control > _MAX_CONTROL_FRACTION * unbounded or exceeds_gain


def score_run(
    setting: Setting, run: Run, oracle_episodes: Sequence[Episode], tested: Mapping[str, Sequence[str]]
) -> SuiteResult | None:
    """Score a finished run. Return None if no step was scored.

    `tested` maps each memory under test to the built-in memories that may be its rival.
    """
    rivals = [rival.label for rival in parse_memories(setting.rivals, None)]
    (suite,) = run.plan.suites.values()
    (cases,) = run.plan.cases.values()
    episodes: defaultdict[str, _EpisodesByBudget] = defaultdict(dict)
    for cell in run.plan.cells:
        episodes[cell.swept or cell.memory.label][cell.budget] = run.select(memory=cell.memory.label)
    unscored = {name: reason for name in episodes if (reason := _get_unscored_reason(episodes[name], setting))}
    for name in (*rivals, *REFERENCE_MEMORIES):
        if name in unscored:
            raise InputError(f"Cannot score suite {setting.name}: built-in memory {name} failed. {unscored[name]}")
    measured = {name for episode in run.episodes for name in episode.metrics}
    metric = next((metric for metric in suite.metrics if metric.tested and metric.name in measured), None)
    if metric is None:
        return None
    points = {
        name: tuple(_estimate_point(name, budget, sample, metric) for budget, sample in by_budget.items())
        for name, by_budget in episodes.items()
        if name not in unscored
    }

    def orient_point(point: CurvePoint) -> float:
        return orient_score(metric, point.score.mean)

    unbounded = max((point for name in (FULL_HISTORY, *rivals) for point in points[name]), key=orient_point)
    unbounded_episodes = episodes[unbounded.memory][unbounded.budget]
    target = TARGET_FRACTION * orient_point(unbounded)
    swept = [name for name in dict.fromkeys([*tested, *rivals, SWEPT_CONTROL]) if name in points]
    curves = {}
    for name in swept:
        pooled = _flatten_budgets(episodes[name])
        differences, mean_differences = {}, {}
        for other in swept:
            if name in tested and other != name:
                pairs = ((sample, episodes[other][budget]) for budget, sample in episodes[name].items())
                differences[other] = tuple(_estimate_difference(*pair, metric) for pair in pairs)
                mean_differences[other] = _estimate_difference(pooled, _flatten_budgets(episodes[other]), metric)
        tokens = interpolate_tokens(target, [(point.tokens, orient_point(point)) for point in points[name]])
        interval = estimate_tokens_interval(list(episodes[name].values()), unbounded_episodes, metric)
        curves[name] = Curve(
            points[name], _estimate_mean(pooled, metric), tokens, interval, differences, mean_differences
        )

    def orient_mean(name: str) -> float:
        return orient_score(metric, curves[name].mean.mean)

    references = {name: points[name][-1] for name in REFERENCE_MEMORIES}
    floor = orient_point(references[NO_MEMORY])

    def is_fault(control: str) -> bool:
        if control == SWEPT_CONTROL:
            return orient_mean(control) > max(map(orient_mean, rivals))
        score = orient_point(references[control])
        wins = score > max(orient_point(points[name][-1]) for name in rivals)
        return wins or exceeds_control_limit(score, floor, orient_point(unbounded))

    simple_rival = max((name for name in rivals if name != FEATURED_MEMORY), key=orient_mean)
    oracle = _estimate_mean(oracle_episodes, replace(metric, name=setting.oracle.metric or metric.name))
    hashes = sorted(run.manifest.hashes[file] for file in run.plan.data_files)
    return SuiteResult(
        setting=setting,
        metric=metric,
        unit=suite.unit,
        units=len(cases),
        clusters=count_clusters(run.episodes),
        data_digest=hashlib.sha256("".join(hashes).encode()).hexdigest()[:8] if hashes else None,
        curves=curves,
        rivals={name: max(candidates, key=orient_mean) for name, candidates in tested.items() if name in curves},
        simple_rival=simple_rival,
        oracle=oracle,
        has_gap=orient_mean(simple_rival) - floor < MAX_RIVAL_GAIN * (orient_score(metric, oracle.mean) - floor),
        reference_points=references,
        unbounded=unbounded,
        target=orient_score(metric, target),
        faults=tuple(filter(is_fault, CONTROLS)),
        unscored=unscored,
        failed_episodes=sum(not episode.finished for episode in run.episodes),
    )


def _get_unscored_reason(by_budget: _EpisodesByBudget, setting: Setting) -> str | None:
    episodes = _flatten_budgets(by_budget)
    # A mean over the remaining episodes would be biased in favor of a memory that fails on the hard ones.
    if failed := [episode for episode in episodes if not episode.finished]:
        return f"{len(failed)} of its {len(episodes)} episodes failed: {failed[0].error or failed[0].outcome}"
    record_count = max(
        round(episode.metrics.get("transition_coverage", 0) * len(episode.counts["transitions"]))
        for episode in episodes
    )
    if setting.capacity and record_count > setting.capacity and episodes[0].memory != FULL_HISTORY:
        return f"It stored {record_count:,} records, which exceeds capacity={setting.capacity}."
    return None


def _flatten_budgets(by_budget: _EpisodesByBudget) -> list[Episode]:
    return [episode for episodes in by_budget.values() for episode in episodes]


def _estimate_point(memory: str, budget: int | None, episodes: list[Episode], metric: Metric) -> CurvePoint:
    tokens, cost = _estimate_mean(episodes, _TOKENS), estimate_mean(episodes, _INPUT_COST)
    return CurvePoint(memory, budget, tokens.mean, _estimate_mean(episodes, metric), cost.mean if cost else None)


def _estimate_mean(episodes: Sequence[Episode], metric: Metric) -> Estimate:
    mean = estimate_mean(episodes, metric.name, successes=metric.binary)
    assert mean is not None
    return mean


def _estimate_difference(episodes: list[Episode], baseline: list[Episode], metric: Metric) -> Difference:
    difference = estimate_difference(episodes, baseline, metric.name, successes=metric.binary)
    assert difference is not None
    return difference
