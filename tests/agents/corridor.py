"""A minimal environment with percepts, so that these tests depend on no built-in one."""

import gymnasium as gym

from ctwm_gym.percept import Percept
from ctwm_gym.spaces import AnyText


class Corridor(gym.Env):
    """Rooms s0, s1, ...; "forward" has reward 1, and the last room ends the episode."""

    metadata = {"render_modes": [], "instructions": "Walk to the last room."}  # noqa: RUF012

    def __init__(self, length=4, limit=20, actions=("forward", "wait"), pinned=None, cue="here"):
        self.observation_space = AnyText()
        self.action_space = AnyText()
        self.length, self.limit, self.actions, self.pinned, self.cue = length, limit, actions, pinned, cue

    def examples(self):
        return tuple((f"Room x{n}.", f"Plan {n}.", "forward") for n in range(3))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world = (options or {}).get("world", "")
        self.room = 0
        self.taken = []
        return self._observe()

    def step(self, action):
        self.taken.append(action)
        self.room += action == "forward"
        text, info = self._observe()
        return text, float(action == "forward"), self.room == self.length, len(self.taken) == self.limit, info

    def _observe(self):
        percept = Percept(f"s{self.room}", self.cue, self.actions, pinned=self.pinned, world=self.world)
        return f"Room s{self.room}.", percept.info()
