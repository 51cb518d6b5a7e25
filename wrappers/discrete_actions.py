"""A `Discrete` action space over text actions, for RL libraries."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from ctwm_gym.errors import InputError, check_count
from ctwm_gym.wrappers.memory import MemoryProxyWrapper
from ctwm_gym.wrappers.perceiver import get_admissible_actions


class DiscreteActions(MemoryProxyWrapper, gym.utils.RecordConstructorArgs):
    """Action i is `info["admissible_actions"][i]`, and `info["action_mask"]` marks the valid indices.

    A masked action is sent as the empty string, which is a no-op in the built-in environments. Where any text is
    valid, as at a LongMemEval question, action 0 is the empty answer.

    Args:
        env: An environment with text actions.
        n: The size of the action space. Defaults to `env.metadata["max_actions"]`.
    """

    def __init__(self, env: gym.Env[Any, str], *, n: int | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, n=n)
        gym.Wrapper.__init__(self, env)
        self._action_count = check_count("The action count n", env.metadata.get("max_actions") if n is None else n, 1)
        self.action_space = gym.spaces.Discrete(self._action_count)
        self._actions: tuple[str, ...] = ()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._add_action_mask(info, "")

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if not self.action_space.contains(action):
            raise InputError(f"action must be an integer in [0, {self._action_count - 1}], got {action!r}.")
        text = self._actions[action] if action < len(self._actions) else ""
        observation, reward, terminated, truncated, info = self.env.step(text)
        return observation, reward, terminated, truncated, self._add_action_mask(info, text)

    def action_masks(self) -> NDArray[np.int8]:
        """Return the current action mask. sb3-contrib requires this method name."""
        mask = np.zeros(self._action_count, dtype=np.int8)
        mask[: max(len(self._actions), 1)] = 1
        return mask

    def _add_action_mask(self, info: dict[str, Any], action: str) -> dict[str, Any]:
        if (actions := get_admissible_actions(info)) is None:
            raise InputError(
                'DiscreteActions requires a list in info["admissible_actions"] or ["admissible_commands"].'
            )
        self._actions = actions
        if len(self._actions) > self._action_count:
            raise InputError(
                f"The state has {len(self._actions)} actions, more than n={self._action_count}. Increase n."
            )
        return info | {"admissible_actions": actions, "action_mask": self.action_masks(), "action_text": action}
