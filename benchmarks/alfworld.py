"""The native engine's speed beside the official one's, both through `gym.make`.

python -m benchmarks.alfworld

Both play the same real games from $CTWM_GYM_TEST_DATA, with the same random admissible commands. Every reset is to
another game, which is read and parsed from its file. Times are CPU time.
"""

import gc
import random
import time
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym

import ctwm_gym  # noqa: F401
from benchmarks.common import extract_games, print_table

GRAMMARS = ("put", "move")
GAMES = 8
STEPS = 40
NATIVE_ROUNDS = 50

Walk = tuple[dict[str, str], list[str]]


def sample_walk(env: gym.Env[str, str], options: dict[str, str]) -> Walk:
    rng = random.Random(options["game"])
    _, info = env.reset(options=options)
    commands = []
    for _ in range(STEPS):
        commands.append(rng.choice(info["admissible_actions"]))
        info = env.step(commands[-1])[-1]
    return options, commands


def measure_seconds(env: gym.Env[str, str], walks: list[Walk]) -> tuple[float, float]:
    """Return the mean CPU seconds per reset and per step."""
    gc.collect()  # Excludes the other engine's garbage collection.
    reset_seconds = step_seconds = 0.0
    for options, commands in walks:
        start = time.process_time()
        env.reset(options=options)
        reset_end = time.process_time()
        for command in commands:
            env.step(command)
        step_seconds += time.process_time() - reset_end
        reset_seconds += reset_end - start
    return reset_seconds / len(walks), step_seconds / len(walks) / STEPS


def measure_rows(directory: Path) -> Iterator[list[str]]:
    for grammar in GRAMMARS:
        native, official = (
            gym.make("CTWM-ALFWorld-v0", data_dir=directory / grammar, engine=engine)
            for engine in ("native", "textworld")
        )
        walks = [sample_walk(native, options) for options in native.unwrapped.episodes()[:GAMES]]
        official.reset(options=walks[-1][0])  # Its imports are not timed.
        times = zip(measure_seconds(official, walks), measure_seconds(native, walks * NATIVE_ROUNDS), strict=True)
        for operation, (official_seconds, native_seconds) in zip(("reset to a new game", "step"), times, strict=True):
            yield [
                grammar,
                operation,
                f"{official_seconds * 1e3:,.1f} ms",
                f"{native_seconds * 1e6:,.1f} us",
                f"{official_seconds / native_seconds:,.0f}x",
            ]
        official.close()


if __name__ == "__main__":
    with extract_games() as games:
        print_table(["grammar", "job", "official", "native", "speed-up"], measure_rows(games))
