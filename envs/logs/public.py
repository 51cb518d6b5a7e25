"""The public logs that `ctwm-gym data logs` downloads, and their conversion to one episode on each line."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctwm_gym.envs.download import TAU2_RETAIL_FILE, TAU_AIRLINE_FILE, download_github_file, get_logs_directory
from ctwm_gym.errors import InputError, check_choice
from ctwm_gym.io.files import write_atomically

DATASET_FIELD = "ctwm_gym_dataset"
"""The field that names the dataset in each downloaded episode, so that a renamed copy is recognized."""


def _convert_tau_bench(runs: Any) -> Iterator[dict[str, Any]]:
    for run in runs:
        task = f"airline-{run['task_id']}"
        yield {"id": f"{task}-{run['trial']}", "task": task, "messages": run["traj"]}


def _convert_tau2_bench(results: Any) -> Iterator[dict[str, Any]]:
    """The policy, which is the agent's system prompt, is stored once. A result has its call's id under "id"."""
    system = {"role": "system", "content": results["info"]["environment_info"]["policy"]}
    for run in results["simulations"]:
        messages = [
            {key: message[key] for key in ("role", "content", "tool_calls") if key in message}
            | ({"tool_call_id": message["id"]} if message["role"] == "tool" else {})
            for message in run["messages"]
        ]
        yield {"id": f"retail-{run['task_id']}-{run['trial']}", "task": run["task_id"], "messages": [system, *messages]}


_DATASETS = {"airline": (TAU_AIRLINE_FILE, _convert_tau_bench), "retail": (TAU2_RETAIL_FILE, _convert_tau2_bench)}


def download_logs(directory: Path | None = None, *, mirror: str | None = None, force: bool = False) -> Path:
    """Download and convert each log into `directory`, and return it. An existing log is kept unless `force` is set."""
    directory = directory or get_logs_directory()
    for name, (source, convert) in _DATASETS.items():
        if force or not (directory / f"{name}.jsonl").exists():
            source_path = download_github_file(source, directory / ".downloads", mirror, force=True)
            episodes = convert(json.loads(source_path.read_bytes()))
            with write_atomically(directory / f"{name}.jsonl") as temporary_path, temporary_path.open("w") as file:
                file.writelines(f"{json.dumps({DATASET_FIELD: name} | episode)}\n" for episode in episodes)
            shutil.rmtree(source_path.parent)
    return directory


def find_dataset(name: str, directory: str | os.PathLike[str] | None) -> Path:
    """Return the path of a downloaded log in `directory`, or by default where `download_logs` puts it."""
    path = Path(directory or get_logs_directory()).expanduser() / f"{check_choice('dataset', name, _DATASETS)}.jsonl"
    if not path.is_file():
        raise InputError(f"dataset={name!r} requires {path}. Download it with `ctwm-gym data logs`.")
    return path
