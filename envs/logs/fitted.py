"""Recognizes, by their content, the logs on whose train and validation tasks CTWM's weights were fitted."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ctwm_gym.chat.messages import Message
from ctwm_gym.envs.logs._log import Log
from ctwm_gym.envs.logs.public import DATASET_FIELD
from ctwm_gym.envs.splits import get_split
from ctwm_gym.errors import InputError

DIGESTS_PATH = Path(__file__).with_name("fitted.json")
"""The digests of each log's fitted episodes. `python -m benchmarks.logs_digests` writes them."""


def compute_digest(messages: Iterable[Message]) -> str:
    """Return a hash of an episode that does not depend on its file, its name or its system prompt."""
    text = "\n".join(str(message) for message in messages if message.role != "system")
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def identify_fitted_log(path: str | os.PathLike[str]) -> str | None:
    """Return the name of a fitted log that `path` has episodes of, or None. Its test split is then safe to score.

    Raises:
        InputError: If a fitted episode is in the test split, because its task was changed.
    """
    names = {digest: name for name, digests in json.loads(DIGESTS_PATH.read_bytes()).items() for digest in digests}
    log = Log(path, "all", None)
    # A download has other trials of the fitted tasks, so the digests do not cover it.
    log_name: str | None = log.read_fields(log.names[0]).get(DATASET_FIELD)
    for episode, task in log.tasks.items():
        if name := names.get(compute_digest(log.read_messages(episode))):
            log_name = name
            if get_split(task) == "test":
                raise InputError(
                    f"CTWM's weights were fitted on the episode {episode!r} of {path}, but its task {task!r} is in the "
                    f"test split. Restore the ids and tasks of the {name} log, or remove its episodes."
                )
    return log_name
