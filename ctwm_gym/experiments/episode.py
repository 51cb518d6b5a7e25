"""The stored result of an episode."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.experiments.plan import Job, SuiteSummary
from ctwm_gym.step import Outcome
from ctwm_gym.suite import Metric, Verdict

ERROR = "error"
"""The outcome of an episode in which a memory, agent, environment or suite raised an exception."""


class Episode(Struct, frozen=True):
    """One episode's result. `env`, `memory` and `agent` are labels."""

    index: int
    env: str
    memory: str
    agent: str
    unit: str
    """The pairing unit: the seed, or else the game or question."""
    seed: int
    options: dict[str, Any] | None
    """The `reset` options."""
    outcome: str
    """A value of `ctwm_gym.agents.Outcome`, or "error"."""
    error: str | None = None
    group: str | None = None
    """The task or question type."""
    final_action: str | None = None
    metrics: dict[str, float] = {}
    """A metric that was not measured is absent."""
    failures: dict[str, int] = {}
    """Decisions with no real action, by reason."""
    counts: dict[str, list[int]] = {}
    """The access counts of states, transitions, reads and writes, largest first."""
    by_visit_rank: dict[str, list[tuple[int, int, int]]] = {}
    """By reader: (visits, predictions, misses) of each state, the most visited first."""
    weights: dict[str, int] = {}
    """For each metric that is a mean over steps, the number of those steps."""
    step_groups: dict[str, dict[str, tuple[float, int]]] = {}
    """By type of step: the mean and the number of steps of each such metric."""
    trials: list[dict[str, float]] = []
    """The metrics of each trial, where there were several. `metrics` holds their means."""
    verdict: Verdict | None = None
    failure_scores: dict[str, float] = {}
    """The scores of an unfinished episode. A `Run` fills it in from `Metric.if_unfinished`."""
    cluster: str | None = None
    """The task or floor plan that it shares with other units. A `Run` fills it in from `Suite.get_cluster`."""

    @property
    def finished(self) -> bool:
        """Whether the environment ended the episode."""
        return self.outcome != ERROR and Outcome(self.outcome).finished

    @property
    def scores(self) -> dict[str, float]:
        """The metrics that enter means and tests."""
        return self.metrics if self.finished else self.failure_scores

    @classmethod
    def from_job(cls, job: Job, outcome: str, **results: Any) -> Episode:
        case = job.case
        return cls(job.index, *job.cell.labels, case.unit, case.seed, case.options, outcome, **results)

    def in_group(self, group: str) -> Episode:
        """Return the episode with only the metrics of one type of episode or step, which may be none."""
        if group == self.group:
            return self
        metrics = self.step_groups.get(group, {})
        means = {name: mean for name, (mean, _) in metrics.items()}
        weights = {name: count for name, (_, count) in metrics.items()}
        return replace(self, metrics=means, failure_scores=means, weights=weights)

    def in_trial(self, trial: int) -> Episode:
        """Return the episode with only the metrics of one trial, counted from 0."""
        return replace(self, metrics=self.trials[trial]) if self.finished else self


def annotate_episodes(episodes: Iterable[Episode], suites: Mapping[str, SuiteSummary]) -> list[Episode]:
    """Return the episodes in order, with `cluster`, and with `failure_scores` for those that did not finish."""
    ordered = [replace(episode, cluster=suites[episode.env].clusters.get(episode.unit)) for episode in episodes]
    ordered.sort(key=lambda episode: episode.index)
    finished = defaultdict(list)
    for episode in ordered:
        if episode.finished:
            finished[episode.env, episode.unit].append(episode)
    return [
        each if each.finished else _score_failure(each, finished[each.env, each.unit], suites[each.env].metrics)
        for each in ordered
    ]


def _score_failure(episode: Episode, peers: Sequence[Episode], metrics: Sequence[Metric]) -> Episode:
    """A finished episode of the same unit shows which metrics this one would have had, and over how many steps."""
    scores = {metric.name: metric.if_unfinished for metric in metrics if metric.if_unfinished is not None}
    if peers:
        scores = {name: score for name, score in scores.items() if any(name in peer.metrics for peer in peers)}
    longest = max([*peers, episode], key=lambda each: sum(each.weights.values()))
    step_groups = {
        group: {name: (scores[name], count) for name, (_, count) in metrics.items() if name in scores}
        for group, metrics in longest.step_groups.items()
    }
    group = episode.group or longest.group
    return replace(episode, failure_scores=scores, weights=longest.weights, step_groups=step_groups, group=group)
