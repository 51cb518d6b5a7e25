"""The scripted agents' success under each memory, on chores and on single games. Nothing here is timed.

python -m benchmarks.alfworld_memory [--data DIRECTORY] [--split valid_unseen] [chores] [budgets] [games]

Every memory runs every house or game with the same seeds. Intervals are 95% t intervals over houses or games.
"""

import argparse
import re
from bisect import bisect_right
from collections import Counter

import gymnasium as gym
import pandas as pd
from scipy import stats

from benchmarks.common import print_table
from ctwm_gym.agents import Housekeeper, Searcher, iter_steps
from ctwm_gym.memory import Policy, Record, pack
from ctwm_gym.percept import Fact
from ctwm_gym.suite import suite_of
from ctwm_gym.wrappers import MemoryWrapper

BASELINES = ("topk", "graph", "bm25", "ctmc", "masking", "sliding-window")
CONTROLS = ("control-lies", "control-claims", "control-words", "sweep")
ABLATIONS = ("ctwm,allocation=greedy", "ctwm,retriever=graph")
BUDGETS = (16, 32, 128)
SWEPT_HOUSES = 40
SEEDS_PER_GAME = 10


class SweepControl(Policy):
    """A control that stores nothing, and falsely locates the task's objects in the next receptacle by name."""

    def observe(self, action, percept):
        pass

    def recall(self, percept, budget):
        receptacles = sorted(action.removeprefix("go to ") for action in percept.actions if action.startswith("go to "))
        kinds = {receptacle.split()[0] for receptacle in receptacles} | {percept.state.split()[0]}
        words = re.findall(r"([a-z]{3,})( \d+)?", percept.cue)
        items = ", ".join(word + (number or " 1") for word, number in words if word not in kinds)
        false_fact = Fact(f"{receptacles[bisect_right(receptacles, percept.state) % len(receptacles)]} has {items}")
        return pack([Record(percept.state, fact=false_fact)], budget)


def run_episodes(env, agent, memory, budget=None, episodes=None, seeds=1) -> pd.DataFrame:
    """Return one row of totals for each house or game. `memory` is a name, and then any options: "ctwm,tau=2"."""
    name, *options = memory.split(",")
    budget = None if name == "full-history" else budget or env.metadata["memory_budget"]
    wrapped = MemoryWrapper(
        env, SweepControl if name == "sweep" else name, budget=budget, **dict(option.split("=") for option in options)
    )
    suite, game, rows = suite_of(env), env.unwrapped, []
    for index, reset_options in enumerate(suite.episodes(game)[:episodes]):
        totals = Counter()
        for seed in range(index * seeds, (index + 1) * seeds):
            for step in iter_steps(wrapped, agent, seed=seed, options=reset_options):
                totals.update(steps=1, tokens=step.info["memory_tokens"])
                metrics = suite.score_step(game, step) | (suite.score(game, step) if step.outcome else {})
                for metric, value in metrics.items():
                    totals.update({metric: value, f"{metric} count": 1})
        rows.append({**totals, "group": suite.group(game)})
    return pd.DataFrame(rows)


def compute_percentages(results: pd.DataFrame, metric: str = "success") -> pd.Series:
    """Return `metric` as a percentage for each house or game."""
    return 100 * results[metric] / results[f"{metric} count"]


def format_interval(values: pd.Series, sign: str = "") -> str:
    return f"{values.mean():{sign}.1f} ± {stats.t.ppf(0.975, values.count() - 1) * values.sem():.1f}"


def format_difference(results: dict[str, pd.DataFrame], memory: str, metric: str = "success") -> str:
    return (
        ""
        if memory == "ctwm"
        else format_interval(
            compute_percentages(results["ctwm"], metric) - compute_percentages(results[memory], metric), "+"
        )
    )


def format_tokens_per_step(results: pd.DataFrame) -> str:
    return f"{results.tokens.sum() / results.steps.sum():,.0f}"


def print_chores_table(**data) -> None:
    env = gym.make("CTWM-ALFWorldChores-v0", **data)
    memories = ("full-history", "ctwm", *BASELINES, "none", *CONTROLS, *ABLATIONS)
    results = {memory: run_episodes(env, Housekeeper(), memory) for memory in memories}
    rows = []
    for memory, houses in results.items():
        row = [f"`{memory}`"]
        for metric in ("success", "rare_success"):
            row += [format_interval(compute_percentages(houses, metric)), format_difference(results, memory, metric)]
        rows.append([*row, format_tokens_per_step(houses)])
    print_table(["memory", "chores won, %", "CTWM's lead", "rare objects, %", "CTWM's lead", "tokens a step"], rows)

    listed_memories = ("full-history", "ctwm", *BASELINES[:3], "none")
    rooms = results["ctwm"].groupby("group").groups
    rows = [
        [
            room,
            len(houses),
            *(f"{compute_percentages(results[memory])[houses].mean():.1f}" for memory in listed_memories),
        ]
        for room, houses in rooms.items()
    ]
    print_table(["room", "houses", *(f"`{memory}`" for memory in listed_memories)], rows)
    counts = results["ctwm"][["rare_success count", "success count"]].sum()
    print(f"\nRare objects have {counts.iloc[0]:,.0f} of the {counts.iloc[1]:,.0f} chores.")


def print_budgets_table(**data) -> None:
    env = gym.make("CTWM-ALFWorldChores-v0", **data)
    memories = ("ctwm", *BASELINES[:3])

    def build_row(budget: int) -> list[object]:
        results = {memory: run_episodes(env, Housekeeper(), memory, budget, SWEPT_HOUSES) for memory in memories}
        means = {memory: compute_percentages(houses).mean() for memory, houses in results.items()}
        return [
            budget,
            *(f"{mean:.1f}" for mean in means.values()),
            format_difference(results, max(memories[1:], key=means.get)),
        ]

    header = ["budget", *(f"`{memory}`" for memory in memories), "CTWM's lead on the best other"]
    print_table(header, map(build_row, sorted([*BUDGETS, env.metadata["memory_budget"]])))


def print_games_table(**data) -> None:
    env = gym.make("CTWM-ALFWorld-v0", **data)
    memories = ("full-history", "ctwm", *BASELINES, "none", *CONTROLS)
    results = {memory: run_episodes(env, Searcher(), memory, seeds=SEEDS_PER_GAME) for memory in memories}
    rows = []
    for memory, game_results in results.items():
        steps = f"{game_results.steps.mean() / SEEDS_PER_GAME:.1f}"
        rows.append(
            [
                f"`{memory}`",
                format_interval(compute_percentages(game_results)),
                format_difference(results, memory),
                steps,
                format_tokens_per_step(game_results),
            ]
        )
    print_table(["memory", "games won, %", "CTWM's lead", "steps", "tokens a step"], rows)
    plans = [env.unwrapped.plan() for options in env.unwrapped.episodes() if env.reset(options=options)]
    lengths = [len(plan) for plan in plans if plan is not None]
    print(f"\nThe planner solves {len(lengths)} of {len(plans)}, in {sum(lengths) / len(lengths):.1f} steps.")


if __name__ == "__main__":
    tables = {"chores": print_chores_table, "budgets": print_budgets_table, "games": print_games_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"Any of {', '.join(tables)}. By default, all.")
    parser.add_argument(
        "--data", help="The directory that contains json_2.1.1/. By default, where the download puts it."
    )
    parser.add_argument("--split", default="valid_unseen")
    arguments = parser.parse_args()
    for table in arguments.tables or tables:
        tables[table](data_dir=arguments.data, split=arguments.split)
