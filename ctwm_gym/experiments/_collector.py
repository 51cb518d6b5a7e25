"""Collect an episode's metrics from the monitors and the suite."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from statistics import fmean
from typing import Any

import gymnasium as gym
from msgspec.structs import asdict, replace

from ctwm_gym.agents import Agent, ModelClient, ReActPrompt, iter_steps
from ctwm_gym.audit import concentration
from ctwm_gym.decision import Call, Decision, Role
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.journal import split_memory, strip_memory
from ctwm_gym.experiments.metrics import make_error_metric
from ctwm_gym.experiments.plan import Job
from ctwm_gym.input_cost import INPUT_COST, CallCostMeter, RelativeCostMeter
from ctwm_gym.reader import score_reader
from ctwm_gym.step import Step
from ctwm_gym.suite import Verdict, suite_of
from ctwm_gym.tokens import make_token_counter
from ctwm_gym.wrappers import TailErrorMonitor, VisitCountMonitor
from ctwm_gym.wrappers.monitors import UNITS
from ctwm_gym.wrappers.perceiver import get_action_text
from ctwm_gym.wrappers.prediction_metrics import READERS
from ctwm_gym.wrappers.token_monitor import Usage

_ERROR_KINDS = (
    *("tail", "head", "overall", "landing_tail", "landing_head"),
    *("seen", "unseen", "seen_excess", "unseen_excess"),
)
_CONCENTRATION_METRICS = ("gini", "skew", "max_over_median", "top10_share", "sigma", "core_mass")


class _RunningMeans:
    """Running means of metrics, each with its own sample count."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._sums[name] += value
            self.counts[name] += 1

    def compute_means(self) -> dict[str, float]:
        return {name: total / self.counts[name] for name, total in self._sums.items()}


class MetricCollector:
    """Runs one episode, with all its trials, inside the monitors.

    `shots` is the example count of the prompt to estimate, or None if the server reports prompt tokens. `reader`
    is the model for reader accuracy, if the job has one.
    """

    def __init__(
        self, memory: gym.Env[Any, Any], job: Job, shots: int | None, reader: ModelClient | None = None
    ) -> None:
        self._error_monitor = TailErrorMonitor(memory)
        self.env = VisitCountMonitor(self._error_monitor)
        self.suite = suite_of(memory)
        self.prompt_estimates: list[int] = []
        self._job = job
        self._shots = shots if isinstance(memory.action_space, gym.spaces.Text | gym.spaces.Discrete) else None
        self._reader = reader
        count_tokens = make_token_counter(job.tokenizer)
        self._count_text_tokens = lru_cache(maxsize=4096)(count_tokens)
        self._call_cost = CallCostMeter(count_tokens, job.cached_price)
        self._relative_cost = RelativeCostMeter(count_tokens, job.cached_price)
        self._has_relative_cost = INPUT_COST in self.suite.metrics
        self._prompt: ReActPrompt | None = None
        self._prompt_tokens: dict[tuple[Any, ...], int | None] = {}
        self._memory_tokens: list[int] = []
        self._calls: list[Call] = []
        self._failures: Counter[str] = Counter()
        self._step_scores = _RunningMeans()
        self._step_groups: defaultdict[str, _RunningMeans] = defaultdict(_RunningMeans)
        self._trials: list[dict[str, float]] = []

    def iter_steps(self, agent: Agent, recorded: Iterable[Decision] = ()) -> Iterator[tuple[Step, Verdict | None]]:
        """Yield each step of each trial with its verdict. Stop after a trial that cannot finish."""
        base_env, recorded = self.env.unwrapped, iter(recorded)
        for trial in range(self._job.trials):
            self._error_monitor.clear()
            reward, scores = 0.0, _RunningMeans()
            for step in iter_steps(self.env, agent, recorded=recorded, **self._job.get_trial_arguments(trial)):
                reward += step.reward
                self._count_tokens(step)
                metrics = self.suite.score_step(base_env, step)
                verdict = self.suite.verdict(base_env, step)
                if self._reader and verdict and verdict.evidence:
                    needed = [need.text for need in verdict.evidence]
                    metrics = metrics | score_reader(self._reader, *_get_step_texts(step), needed)
                if metrics:
                    metrics = _drop_missing(metrics)
                    scores.add(metrics)
                    self._step_scores.add(metrics)
                    if (group := self.suite.group_step(base_env, step)) is not None:
                        self._step_groups[group].add(metrics)
                self._last_step = step, verdict
                yield self._last_step
            base_metrics = {"reward": reward, "steps": step.index + step.taken} | self._compute_error_metrics()
            self._trials.append(_drop_missing(base_metrics | scores.compute_means() | self.suite.score(base_env, step)))
            if not step.taken:
                return

    def add_calls(self, calls: Iterable[Call]) -> None:
        """Count model calls. Calls in decisions are counted automatically."""
        for call in calls:
            self._call_cost.add_call(call)
            self._calls.append(replace(call, messages=(), reply=None, tool_calls=()))

    def build_episode(self) -> Episode:
        """Return the result. Call it after `iter_steps` is exhausted."""
        last, verdict = self._last_step
        assert last.outcome is not None
        counts = {unit: sorted(self.env.counts(unit).values(), reverse=True) for unit in UNITS}
        trial_means = _RunningMeans()
        for metrics in self._trials:
            trial_means.add(metrics)
        predictions = self._error_monitor.prediction_metrics
        costs, weights = {}, dict(self._step_scores.counts)
        if history_cost := self._relative_cost.history_cost:
            cost = self._relative_cost.memory_cost + self._call_cost.memory_cost
            costs = {INPUT_COST.name: cost / history_cost, "input_cost_tokens": cost}
            costs["full_history_cost_tokens"] = history_cost
            weights[INPUT_COST.name] = math.ceil(history_cost)  # The weighted mean is then the ratio of the totals.
        return Episode.from_job(
            self._job,
            last.outcome.value,
            group=self.suite.group(self.env.unwrapped),
            final_action=get_action_text(last.decision.action, last.next_info),
            metrics=trial_means.compute_means()
            | self._step_scores.compute_means()
            | costs
            | _drop_missing(self._compute_token_metrics() | self._compute_access_metrics(counts)),
            failures=dict(self._failures),
            counts=counts,
            by_visit_rank={
                reader: predictions.count_by_visit_rank(reader)
                for reader in READERS
                if make_error_metric("overall", reader) in self._trials[-1]
            },
            weights=weights,
            step_groups={
                group: {name: (mean, each.counts[name]) for name, mean in each.compute_means().items()}
                for group, each in self._step_groups.items()
            },
            trials=self._trials if self._job.trials > 1 else [],
            verdict=verdict,
        )

    def _count_tokens(self, step: Step) -> None:
        if step.decision.calls:
            self.add_calls(step.decision.calls)
        if step.decision.failure is not None:
            self._failures[step.decision.failure] += 1
        if self._has_relative_cost and step.taken:
            if step.index == 0:
                self._relative_cost.start_episode(self.suite.get_system_prompt(self.env.unwrapped))
            self._relative_cost.add_step(*_get_step_texts(step))
        if step.info["percept"].cue is None:
            return
        self._memory_tokens.append(step.info["memory_tokens"])
        if self._shots is not None and (tokens := self._count_base_prompt_tokens(step, self._shots)) is not None:
            self.prompt_estimates.append(tokens + step.info["memory_tokens"])

    def _count_base_prompt_tokens(self, step: Step, shots: int) -> int | None:
        """Count the prompt without the memory block, since recounting Full History's would take quadratic time."""
        percept = step.info["percept"]
        pinned, block = split_memory(step.info["memory_context"])
        env_text = step.observation[: len(step.observation) - len(block)]
        cache_key = env_text, pinned, percept.state, percept.actions, percept.pinned, percept.aside
        if cache_key not in self._prompt_tokens:
            self._prompt = self._prompt or ReActPrompt(self.env, shots)
            tokens = self._prompt.count_tokens(env_text, step.info, self._count_text_tokens)
            self._prompt_tokens[cache_key] = None if tokens is None else tokens - self._count_text_tokens(pinned)
        return self._prompt_tokens[cache_key]

    def _compute_error_metrics(self) -> dict[str, float | None]:
        predictions = self._error_monitor.prediction_metrics
        metrics = {"shown_rate": predictions.shown_rate, **asdict(predictions.compute_trust())}
        for reader in READERS:
            errors = self._error_monitor.errors(reader)
            metrics |= {make_error_metric(kind, reader): getattr(errors, kind) for kind in _ERROR_KINDS}
        return metrics

    def _compute_token_metrics(self) -> dict[str, float | None]:
        agent = Usage.from_calls(call for call in self._calls if call.role == Role.AGENT)
        memory = Usage.from_calls(call for call in self._calls if call.role in (Role.MEMORY, Role.EMBEDDER))
        judge = Usage.from_calls(call for call in self._calls if call.role == Role.JUDGE)
        decision_count = len(self._memory_tokens) or 1
        agent_tokens = _sum_tokens(agent) if agent.calls else sum(self.prompt_estimates) or None
        memory_tokens = _sum_tokens(memory) if memory.calls else 0
        is_counted = agent_tokens is not None and memory_tokens is not None
        cost = self._call_cost
        return {
            "input_cost_api": cost.reported_cost / decision_count if cost.has_cached_counts else None,
            "input_cost_estimated": cost.estimated_cost / decision_count if agent.calls else None,
            "memory_tokens": fmean(self._memory_tokens) if self._memory_tokens else None,
            "memory_tokens_max": max(self._memory_tokens, default=None),
            "prompt_tokens_estimated": fmean(self.prompt_estimates) if self.prompt_estimates else None,
            "prompt_tokens_api": agent.prompt_tokens_per_call,
            "completion_tokens_api": agent.completion_tokens_per_call,
            "memory_call_tokens": None if memory_tokens is None else memory_tokens / decision_count,
            "total_tokens": ((agent_tokens or 0) + (memory_tokens or 0)) / decision_count if is_counted else None,
            "total_prompt_tokens_api": agent.prompt_tokens,
            "total_completion_tokens_api": agent.completion_tokens,
            "total_cached_tokens_api": agent.cached_tokens,
            "total_reasoning_tokens_api": agent.reasoning_tokens,
            "total_memory_tokens_api": _sum_tokens(memory),
            "total_judge_tokens_api": _sum_tokens(judge),
            "calls": agent.calls - agent.failed_calls if agent.calls else None,
            "memory_calls": memory.calls - memory.failed_calls if memory.calls else None,
            "unmeasured_calls": agent.unmeasured_calls + memory.unmeasured_calls if self._calls else None,
        }

    def _compute_access_metrics(self, counts: dict[str, list[int]]) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if counts["transitions"]:
            metrics = {"state_coverage": self.env.state_coverage, "transition_coverage": self.env.transition_coverage}
        for unit in UNITS:
            if counts[unit]:
                summary = concentration(counts[unit])
                metrics |= {f"{unit}_{name}": getattr(summary, name) for name in _CONCENTRATION_METRICS}
        return metrics


def _get_step_texts(step: Step) -> tuple[str, str, str]:
    """Return the observation, the memory's text and the action."""
    action = get_action_text(step.decision.action, step.next_info)
    return strip_memory(step.observation, step.info), step.info["memory_context"], action


def _drop_missing(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Remove the metrics that are None or NaN."""
    return {name: float(value) for name, value in metrics.items() if value is not None and not math.isnan(value)}


def _sum_tokens(usage: Usage) -> int | None:
    return None if usage.prompt_tokens is None else usage.prompt_tokens + (usage.completion_tokens or 0)
