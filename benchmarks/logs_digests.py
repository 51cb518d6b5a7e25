"""Record which episodes `benchmarks.logs_fit` fits on, so that the bench recognizes them in any file.

python -m benchmarks.logs_digests
"""

import json

from benchmarks.common import get_data_path
from benchmarks.logs_fit import LOG_WEIGHTS
from benchmarks.logs_playback import TASK_PATTERNS
from ctwm_gym.envs.logs import LogsEnv, get_split
from ctwm_gym.envs.logs.fitted import DIGESTS_PATH, compute_digest


def compute_digests(name):
    log = LogsEnv(get_data_path("logs", f"{name}.jsonl.xz"), task_pattern=TASK_PATTERNS.get(name)).log
    episodes = [episode for episode, task in log.tasks.items() if get_split(task) != "test"]
    return sorted({compute_digest(log.read_messages(episode)) for episode in episodes})


if __name__ == "__main__":
    DIGESTS_PATH.write_text(json.dumps({name: compute_digests(name) for name in LOG_WEIGHTS}) + "\n")
