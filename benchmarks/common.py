"""Shared benchmark helpers: real data sets, the reference environment, and table output."""

import lzma
import os
import random
import shutil
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print Markdown, each row as soon as it is ready."""
    print("", "| " + " | ".join(header) + " |", "| --- " * len(header) + "|", sep="\n")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def get_data_path(*parts: str) -> Path:
    directory = os.environ.get("CTWM_GYM_TEST_DATA") or sys.exit(
        "Set CTWM_GYM_TEST_DATA to the directory of real data."
    )
    return Path(directory, *parts)


@contextmanager
def extract_games() -> Iterator[Path]:
    """Yield a temporary directory with a `data_dir` for each grammar."""
    with tempfile.TemporaryDirectory() as directory, tarfile.open(get_data_path("alfworld", "games.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
        yield Path(directory)


@contextmanager
def extract_questions() -> Iterator[Path]:
    archive_path = get_data_path("longmemeval", "longmemeval_s_sample.json.xz")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, archive_path.stem)
        with lzma.open(archive_path) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield path


def measure_frozen_lake_step(steps: int = 50_000) -> float:
    """Return the seconds per step of `gym.make("FrozenLake-v1")`, excluding resets and action sampling."""
    import gymnasium as gym

    env = gym.make("FrozenLake-v1")
    env.reset(seed=0)
    actions = random.Random(0).choices(range(4), k=steps)
    start = time.perf_counter()
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            paused = time.perf_counter()
            env.reset()
            start += time.perf_counter() - paused
    return (time.perf_counter() - start) / steps


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start
