"""The environment whose action is a priority for each segment that a memory could keep."""

import os
from itertools import pairwise
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray

from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.errors import InputError, check_count
from ctwm_gym.input_cost import DEFAULT_CACHED_PRICE, InputCostMeter, check_cached_price
from ctwm_gym.memory.budget import Budget, render_within_budget
from ctwm_gym.memory.ctwm.steps.history import NO_INDICES, StepHistory
from ctwm_gym.memory.retention.candidates import (
    DEFAULT_MAX_CANDIDATES,
    FEATURE_NAMES,
    MAX_FEATURE_VALUE,
    Candidates,
    Observation,
    Selector,
    take_snapshot,
)
from ctwm_gym.memory.retention.policy import extend_history
from ctwm_gym.retention._episode import Episode, EpisodeCache
from ctwm_gym.token_cache import cache_counts
from ctwm_gym.tokens import Tokenizer, make_token_counter


class RetentionEnv(gym.Env[Observation, NDArray[Any]]):
    """Plays back an agent's log. Before each logged action, the policy decides what the agent's memory keeps.

    The candidates are the segments that were kept, and those that have just left the current observation. The
    observation has their `features`, a row for each, and a `mask` of the rows in use. The action has a priority for
    each row. The environment keeps the candidates with the highest priorities that fit the budget, and evicts the
    others for good. The reward is 1 if the logged action has needs and the kept text shows them all, and else 0.

    `info` has `segments` (the candidates' texts), `observation` (the text that the agent sees now), `episode_name`,
    and, for the step just taken, `memory_context`, `memory_tokens`, `need_count` and `shown_count`.
    `reset(options={"episode": name})` selects an episode, and otherwise one is drawn at random.

    Args:
        path: A log file, archive or directory. By default, a small log of a scripted agent.
        budget: The maximum number of tokens of the rendered memory. By default it follows the log's length.
        split: "train", "validation", "test" or "all". All episodes of one task are in the same split.
        partial_credit: From 0 to 1. A step with a missed need earns this times the share of its needs that are shown.
        cost_price: What the reward loses for each uncached token of the agent's request.
        cached_price: The price of a cached input token relative to an uncached one.
        min_priority: A candidate with at most this priority is evicted even if it fits.
        max_candidates: The number of rows. If there are more segments, neighbours are merged into one candidate.
        tokenizer: A tiktoken or Hugging Face name, or a function from text to a token count. Defaults to an estimate.
        pin: As in `MemoryWrapper`, which shows the task within the budget. False disables that.
        task_pattern: As in `CTWM-Logs-v0`.
        cache_megabytes: About how much memory prepared episodes may take. A reset to one of them is almost free.

    Attributes:
        feature_names: The name of each column of `features`.
        episode_names: The episodes of the split.
        budget: The budget in tokens.
        step_index: The number of steps taken in this episode.
        candidates: The current candidates, as indices of segments in `get_history()`.
    """

    feature_names = FEATURE_NAMES

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        budget: int | None = None,
        split: str = "all",
        *,
        partial_credit: float = 0.0,
        cost_price: float = 0.0,
        cached_price: float = DEFAULT_CACHED_PRICE,
        min_priority: float | None = None,
        max_candidates: int = DEFAULT_MAX_CANDIDATES,
        tokenizer: Tokenizer = None,
        pin: str | bool | None = None,
        task_pattern: str | None = None,
        cache_megabytes: int = 1024,
    ) -> None:
        self._partial_credit = _check_fraction("partial_credit", partial_credit)
        self._cost_price = _check_fraction("cost_price", cost_price)
        self._cache_bytes = check_count("cache_megabytes", cache_megabytes) * 2**20
        self._selector = Selector(max_candidates, min_priority)
        self._logs = LogsEnv(path, split, task_pattern)
        self.episode_names = self._logs.log.names
        self.budget = check_count("budget", self._logs.metadata["memory_budget"] if budget is None else budget)
        self._count_tokens = make_token_counter(tokenizer)
        self._budget = Budget(self.budget, cache_counts(self._count_tokens))
        self._cached_price, self._pin = check_cached_price(cached_price), pin
        self._cache = EpisodeCache()
        self._episode: Episode | None = None
        self._history: StepHistory | None = None
        self.step_index, self._kept, self._context = 0, NO_INDICES, ""
        features = gym.spaces.Box(0, MAX_FEATURE_VALUE, (max_candidates, len(FEATURE_NAMES)))
        space = gym.spaces.Dict(features=features, mask=gym.spaces.MultiBinary(max_candidates))
        self.observation_space = cast(gym.Space[Observation], space)
        self.action_space = gym.spaces.Box(-1, 1, (max_candidates,))

    @property
    def episode(self) -> Episode:
        """The whole current episode. It has the future, so only an oracle may read it."""
        if self._episode is None:
            raise ResetNeeded("No episode is in progress. Call reset() first.")
        return self._episode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        if unknown := options.keys() - {"episode"}:
            raise InputError(f'Unknown reset options {sorted(unknown)}. The only option is "episode".')
        names = self.episode_names
        name = str(options["episode"]) if options else names[self.np_random.integers(len(names))]
        return self.set_state({"episode": name, "step": 0, "kept": [], "memory_context": ""})

    def step(self, action: NDArray[Any]) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        episode = self.episode
        if self.step_index == len(episode.needs):
            raise ResetNeeded("The episode has ended. Call reset() first.")
        previous_context, pinned = self._context, episode.pinned_lines[self.step_index]
        self._kept, self._context, token_count = self._select_within_budget(action, pinned)
        evidence = episode.checker.check_step(self.step_index, self._context)
        need_count, shown_count = len(evidence), sum(need.shown for need in evidence)
        reward = 0.0
        if need_count:
            reward = 1.0 if shown_count == need_count else self._partial_credit * shown_count / need_count
        if self._cost_price:
            reward -= self._cost_price * self._compute_input_cost(previous_context)
        self.step_index += 1
        observation, info = self._observe()
        info.update(
            memory_context=self._context, memory_tokens=token_count, need_count=need_count, shown_count=shown_count
        )
        return observation, reward, self.step_index == len(episode.needs), False, info

    def get_state(self) -> dict[str, Any]:
        """Return the position in the current episode and what is kept, as JSON values."""
        name, kept = self.episode.name, self._kept.tolist()
        return {"episode": name, "step": self.step_index, "kept": kept, "memory_context": self._context}

    def set_state(self, state: dict[str, Any]) -> tuple[Observation, dict[str, Any]]:
        """Continue from a result of `get_state`, and return what `reset` does. The options must be the same."""
        name = state["episode"]
        options = {"budget": self.budget, "pin": self._pin}
        self._episode = self._cache.get(name) or Episode(self._logs, name, self._count_tokens, options)
        self._cache.add_episode(self._episode, self._cache_bytes)
        self.step_index = state["step"]
        self._kept, self._context = np.array(state["kept"], np.int32), state["memory_context"]
        self._history = None
        return self._observe()

    def get_history(self) -> StepHistory:
        """Return the steps up to the current observation, for a policy that computes features of its own."""
        self._history = self._history or StepHistory(self._count_tokens)
        return extend_history(self._history, self.episode.steps[: self.step_index + 1])

    def close(self) -> None:
        self._episode, self._history, self._cache = None, None, EpisodeCache()
        self._budget = Budget(self.budget, cache_counts(self._count_tokens))
        vars(self).pop("candidates", None)

    def _observe(self) -> tuple[Observation, dict[str, Any]]:
        episode, step_index = self.episode, self.step_index
        is_prepared = step_index < len(episode.snapshots)
        snapshot = episode.snapshots[step_index] if is_prepared else take_snapshot(self.get_history(), step_index)
        self.candidates = candidates = Candidates(snapshot, self._kept, self._selector.max_candidates)
        texts = [episode.texts[index] for index in candidates.segments.tolist()]
        if len(candidates) < len(texts):
            texts = ["".join(texts[start:end]) for start, end in pairwise(candidates.bounds.tolist())]
        info = {"segments": tuple(texts), "observation": episode.steps[step_index].text, "episode_name": episode.name}
        return candidates.build_observation(), info

    def _select_within_budget(self, action: NDArray[Any], pinned: str) -> tuple[NDArray[np.int32], str, int]:
        """Select as `Driver.step` does: the pinned line and the kept text must fit together."""
        budget, kept = self._budget, NO_INDICES

        def render(max_tokens: int) -> tuple[str, tuple[()]]:
            nonlocal kept
            remaining = budget.less(budget.tokens - max_tokens + budget.count(pinned))
            kept, text = self._selector.select_segments(self.candidates, action, remaining)
            return pinned + text, ()

        recall = render_within_budget(budget, render)
        return kept, recall.text, recall.tokens

    def _compute_input_cost(self, previous_context: str) -> float:
        episode, meter = self.episode, InputCostMeter(self._budget.count, self._cached_price)
        prefix = episode.system_prompt and f"{episode.system_prompt}\n"
        if self.step_index:
            meter.add_request(f"{prefix}{previous_context}\n{episode.steps[self.step_index - 1].text}")
        return meter.add_request(f"{prefix}{self._context}\n{episode.steps[self.step_index].text}")


def _check_fraction(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, got {value!r}.")
    return value
