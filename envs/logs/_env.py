"""The environment that plays a log back, and its suite."""

import math
import os
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.error import ResetNeeded

from ctwm_gym.chat.messages import ObservationPart
from ctwm_gym.decision import Decision
from ctwm_gym.envs.logs._episode import LoggedEpisode, LoggedStep, Need, build_episode, join_parts
from ctwm_gym.envs.logs._log import Log
from ctwm_gym.envs.logs.public import find_dataset
from ctwm_gym.errors import InputError
from ctwm_gym.input_cost import INPUT_COST
from ctwm_gym.needs import NEEDED_RECALL, NeededRecallSuite
from ctwm_gym.spaces import AnyText

_CHARACTERS_PER_BUDGET_TOKEN = 40  # At 4 characters a token, the default budget is a tenth of an episode.
_MIN_DEFAULT_BUDGET = 128
_SWEEP_LENGTH = 3


class Playback:
    """The agent of a log. It returns an empty action, since the environment takes the logged one."""

    def reset(self, env: gym.Env[Any, Any], seed: int | None = None) -> None:
        pass

    def act(self, observation: Any, info: dict[str, Any]) -> Decision:
        return Decision("")


class LogsSuite(NeededRecallSuite):
    """Plays each episode of the log once, and scores needed recall and input cost."""

    unit = "episode"
    data_option = "path"
    data_is_optional = True
    needs_agent = False
    metrics = (NEEDED_RECALL, INPUT_COST)
    # The first is the baseline.
    memories = "sliding-window,ctwm,ctwm,stable_prefix=true,label=ctwm-stable,masking,bm25,full-history"

    def episodes(self, env: LogsEnv) -> list[dict[str, Any]]:
        return [{"episode": name} for name in env.log.names]

    def get_cluster(self, env: LogsEnv, options: dict[str, Any]) -> str:
        return env.log.tasks[options["episode"]]

    def data_files(self, env: LogsEnv) -> tuple[Path, ...]:
        return env.log.files

    def scripted_agent(self, env: LogsEnv) -> str:
        return f"{__name__}:Playback"

    def get_system_prompt(self, env: LogsEnv) -> str:
        return env.system_prompt


class LogsEnv(gym.Env[str, str]):
    """Plays back an agent's logs, so that a memory can be scored on what that agent needed.

    An observation is the text of the user and tool messages between two assistant messages.
    `info["observation_parts"]` has a tuple `(speaker, call, text)` for each of those messages: "user" or "tool", the
    text of the call that a result answers or None, and the message's text. `step` ignores its argument, takes the
    logged action, and puts its text in `info["action_text"]`. Every reward is 0, and an episode ends with its last
    assistant message.

    `reset(options={"episode": name})` selects an episode by name. `reset(seed=n)` selects the episode at index `n`,
    and `reset()` selects the next. Both wrap around.

    Args:
        path: A log file, archive or directory. By default, a small log of a scripted agent.
        split: "train", "validation", "test" or "all". All episodes of one task are in the same split.
        task_pattern: A regular expression whose match in an episode's name is its task. By default the task is the
            episode's `task` or `task_id` field, or else its name without a trial index, or else a hash of its first
            user message.
        dataset: "airline" or "retail", a public log that `ctwm-gym data logs` downloads. `path` is then its directory.

    Attributes:
        episode: The name of the current episode.
        task: The task of the current episode.
        system_prompt: The system messages and tool definitions of the current episode.
        needs: The spans that the last action needed, each with the step that it came from. They are labels, which
            no memory may read.
        needed: The texts of `needs`.
    """

    suite = LogsSuite()

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        split: str = "all",
        task_pattern: str | None = None,
        dataset: str | None = None,
    ) -> None:
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self.log = Log(path if dataset is None else find_dataset(dataset, path), split, task_pattern)
        budget = max(self.log.median_characters / _CHARACTERS_PER_BUDGET_TOKEN, _MIN_DEFAULT_BUDGET)
        budgets = [2 ** (round(math.log2(budget)) + exponent) for exponent in range(_SWEEP_LENGTH)]
        self.metadata = self.metadata | {"memory_budget": budgets[0], "memory_budgets": budgets}
        self.episode = self.task = self.system_prompt = ""
        self.needs: tuple[Need, ...] = ()
        self.needed: tuple[str, ...] = ()
        self._next_index = 0
        self._steps: tuple[LoggedStep, ...] = ()
        self._step_index = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        if unknown := options.keys() - {"episode"}:
            raise InputError(f'Unknown reset options {sorted(unknown)}. The only option is "episode".')
        index = self._next_index if seed is None else seed
        self._next_index = index + 1
        self.episode = str(options["episode"]) if options else self.log.names[index % len(self.log.names)]
        self.task = self.log.get_task(self.episode)
        episode = self.read_episode(self.episode)
        self._steps, self._step_index = episode.steps, 0
        self.needs = self.needed = ()
        self.system_prompt = episode.system_prompt
        return join_parts(episode.first_observation_parts), self._build_info(episode.first_observation_parts)

    def step(self, action: Any) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if self._step_index == len(self._steps):
            raise ResetNeeded("No episode is in progress. Call reset() first.")
        step = self._steps[self._step_index]
        self._step_index += 1
        self.needs, self.needed = step.needs, tuple(need.text for need in step.needs)
        info = self._build_info(step.next_observation_parts) | {"action_text": step.action}
        return join_parts(step.next_observation_parts), 0.0, self._step_index == len(self._steps), False, info

    def read_episode(self, name: str) -> LoggedEpisode:
        """Return a whole episode with its needs, for use as training labels. No memory may read it."""
        return build_episode(self.log.read_messages(name), self.log.has_calls)

    def _build_info(self, parts: tuple[ObservationPart, ...]) -> dict[str, Any]:
        return {"state": f"step-{self._step_index}", "admissible_actions": (), "observation_parts": parts}
