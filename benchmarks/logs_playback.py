"""The real agents' logs as plain text, and an environment that plays them back with no help in `info`."""

import lzma
import tempfile
from functools import cache
from pathlib import Path

import gymnasium as gym

from benchmarks.common import get_data_path
from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.spaces import AnyText

TASK_PATTERNS = {"airline": r"^\w+-\d+"}


@cache
def read_episodes(log, split):
    """Return each episode as its first observation and a list of (action, needed spans, next observation)."""

    def join_parts(parts):
        return "\n".join(text for _, _, text in parts)

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{log}.jsonl")
        path.write_bytes(lzma.decompress(get_data_path("logs", f"{log}.jsonl.xz").read_bytes()))
        env = LogsEnv(path, split=split, task_pattern=TASK_PATTERNS.get(log))
        episodes = [env.read_episode(name) for name in env.log.names]
    return [
        (
            join_parts(episode.first_observation_parts),
            [
                (step.action, [need.text for need in step.needs], join_parts(step.next_observation_parts))
                for step in episode.steps
            ],
        )
        for episode in episodes
    ]


class PlaybackEnv(gym.Env):
    """Returns the observations of `options["episode"]`, for any action."""

    observation_space = action_space = AnyText()

    def reset(self, *, seed=None, options=None):
        first_observation, steps = options["episode"]
        self.observations = (observation for _, _, observation in steps)
        return first_observation, {}

    def step(self, action):
        return next(self.observations), 0.0, False, False, {}
