"""Needed recall on the test tasks of real agents' logs, in GPT-2 tokens, and the cost of a step on them.

python -m benchmarks.logs [recall] [allocations] [transfer] [chores] [speed]

The logs are played as plain text, so a memory must infer who spoke and which call a result answers.
"""

import sys
import time
from functools import cache, lru_cache
from unittest.mock import patch

import gymnasium as gym
import numpy as np

from benchmarks.common import extract_games, print_table
from benchmarks.logs_fit import LOG_WEIGHTS, fit_model
from benchmarks.logs_playback import PlaybackEnv, read_episodes
from ctwm_gym.agents import Housekeeper
from ctwm_gym.memory import Recall
from ctwm_gym.memory.ctwm.steps.retriever import StepRetriever
from ctwm_gym.needs import NeedChecker
from ctwm_gym.tokens import make_token_counter
from ctwm_gym.wrappers import CTWMMemory, MemoryWrapper

BUDGETS = {
    "retail": (256, 512),
    "airline": (256, 512),
    "textworld": (128, 256),
    "swe": (512, 2048),
    "swe-long": (2048, 8192),
    "data-analysis": (512, 2048),
}
CELLS = [(log, budget) for log, budgets in BUDGETS.items() for budget in budgets]
COLUMNS = [f"{log} {budget}" for log, budget in CELLS]
HOUSE_COUNT = 40


@cache
def make_gpt2_counter():
    return lru_cache(maxsize=2**16)(make_token_counter("gpt2"))


def score_episodes(log, budget, memory="ctwm", **options):
    """Return two rows: each test episode's steps whose needs were shown, and its steps with a need."""
    env = MemoryWrapper(PlaybackEnv(), memory, budget=budget, tokenizer=make_gpt2_counter(), **options)
    recall, counts = env.policy.recall, []
    for episode in read_episodes(log, "test"):
        observation, steps = episode
        _, info = env.reset(seed=0, options={"episode": episode})
        checker, outcomes = NeedChecker(), []
        for index, (action, needs, next_observation) in enumerate(steps):
            if evidence := checker.check(observation, info["memory_context"], action, needs):
                outcomes.append(all(each.shown for each in evidence))
            # These memories' texts do not depend on their earlier ones, so those that are not scored are skipped.
            is_scored = index + 1 < len(steps) and steps[index + 1][1]
            env.policy.recall = recall if is_scored else lambda percept, budget: Recall()
            observation, info = next_observation, env.step(action)[4]
        counts.append((sum(outcomes), len(outcomes)))
    return np.array(counts).T


@cache
def score_cells(memory="ctwm", **options):
    return [score_episodes(log, budget, memory, **options) for log, budget in CELLS]


def format_percent(counts):
    return f"{100 * counts[0].sum() / counts[1].sum():.0f}"


def format_difference(counts, other_counts):
    """Return the paired difference in points, with half its 95% interval. An episode is one cluster."""
    differences, step_counts = counts[0] - other_counts[0], counts[1]
    mean = differences.sum() / step_counts.sum()
    error = np.std(differences - mean * step_counts, ddof=1) * len(step_counts) ** 0.5 / step_counts.sum()
    return f"{100 * mean:+.0f}±{196 * error:.0f}"


def print_recall():
    baseline = score_cells("sliding-window")
    rows = [["`ctwm`", *map(format_percent, score_cells())], ["`sliding-window`", *map(format_percent, baseline)]]
    rows.append(["CTWM less Sliding Window", *map(format_difference, score_cells(), baseline)])
    print_table(["memory", *COLUMNS], [*rows, ["steps with a need", *(counts[1].sum() for counts in baseline)]])


def print_allocations():
    rows = [
        [f"`{allocation}`", *map(format_difference, score_cells(allocation=allocation), score_cells())]
        for allocation in ("equal", "pieces", "greedy")
    ]
    print_table(["allocation, less `rank`", *COLUMNS], rows)


def print_transfer():
    """Score each log with a model that was fitted without it, and without the other log of the same agent or kind."""
    cells = {}
    for group in (("retail", "airline"), ("textworld", "alfworld"), ("swe", "swe-long"), ("data-analysis",)):
        with patch.object(StepRetriever, "model", fit_model([log for log in LOG_WEIGHTS if log not in group])):
            cells |= {cell: format_percent(score_episodes(*cell)) for cell in CELLS if cell[0] in group}
    print_table(["model", *COLUMNS], [["fitted without that kind", *(cells[cell] for cell in CELLS)]])


class TextOnly(gym.Wrapper):
    """Removes the percept that ALFWorld's parser puts in `info`."""

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return observation, {"admissible_actions": info["admissible_actions"]}

    def step(self, action):
        *results, info = self.env.step(action)
        return *results, {"admissible_actions": info["admissible_actions"]}


def print_chores():
    rows = []
    with extract_games() as directory:
        for memory in ("ctwm", "sliding-window"):
            env = MemoryWrapper(
                TextOnly(gym.make("CTWM-ALFWorldChores-v0", data_dir=directory / "put")), memory, budget=128
            )
            agent, shares = Housekeeper(), []
            for seed in range(0, 3 * HOUSE_COUNT, 3):
                (observation, info), is_done = env.reset(seed=seed), False
                agent.reset(env, seed)
                while not is_done:
                    observation, _, is_done, _, info = env.step(agent.act(observation, info).action)
                shares.append(100 * env.unwrapped.chores_won / env.unwrapped.chores_ended)
            rows.append(
                [f"`{memory}`", f"{np.mean(shares):.0f}±{1.96 * np.std(shares, ddof=1) / len(shares) ** 0.5:.0f}"]
            )
    print_table(["memory", "chores won from the text alone, %"], rows)


def measure_step_seconds(episodes, budget):
    env, start = CTWMMemory(PlaybackEnv(), budget=budget), time.process_time()
    for episode in episodes:
        env.reset(seed=0, options={"episode": episode})
        for action, _, _ in episode[1]:
            env.step(action)
    return (time.process_time() - start) / sum(len(steps) for _, steps in episodes)


def measure_frozen_lake_seconds():
    """Return the CPU time of a FrozenLake step, without resets. `measure_frozen_lake_step` is wall-clock."""
    env, seconds, step_count = gym.make("FrozenLake-v1"), 0.0, 0
    env.reset(seed=0)
    while step_count < 50_000:
        start, is_done = time.process_time(), False
        while not is_done:
            _, _, terminated, truncated, _ = env.step(step_count % 4)
            is_done, step_count = terminated or truncated, step_count + 1
        seconds += time.process_time() - start
        env.reset()
    return seconds / step_count


def print_speed():
    """Print the CPU time of a step with the default token estimate. The first episode loads the compiled kernels."""
    measure_step_seconds(read_episodes("swe-long", "test")[:1], 8192)
    rows = []
    for log, budget in (("textworld", 128), ("airline", 512), ("swe", 2048), ("swe-long", 8192)):
        seconds = measure_step_seconds(read_episodes(log, "test"), budget)
        rows.append([log, budget, f"{seconds * 1e3:.2f}", f"{seconds / measure_frozen_lake_seconds():.0f}"])
    print_table(["log", "budget", "ms a step", "FrozenLake steps"], rows)


TABLES = {
    "recall": print_recall,
    "allocations": print_allocations,
    "transfer": print_transfer,
    "chores": print_chores,
    "speed": print_speed,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or ("recall", "allocations", "transfer", "chores"):
        TABLES[name]()
