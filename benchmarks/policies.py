"""The tables of docs/results/graph-world.md. Nothing here is timed.

python -m benchmarks.policies [explore] [large] [goal] [worlds] [tau]
"""

import sys
import tempfile
from pathlib import Path

import networkx as nx

from benchmarks.common import print_table
from ctwm_gym.experiments import Spec, by_unit, estimate, paired_difference, run_experiment
from ctwm_gym.experiments.planner import parse_memories
from ctwm_gym.experiments.tables import format_estimate

SEEDS = range(2000, 2020)
GRAPH = "graph,label=graph,encoding=compact,k=32"  # Uses its whole budget, in the shared encoding.
EXPLORERS = ("ctwm", "ctwm,guess=false", "topk", "topk,guess=false", "last-outcome", GRAPH)


class Results:
    """One environment's results, by memory."""

    def __init__(self, env, memories, budget, seeds):
        self.run = run_experiment(Spec(envs=env, memories=memories, budget=budget, seeds=seeds, journal=False))
        self.memories = [cell.memory.label for cell in self.run.plan.cells]

    def get_values(self, memory, metric):
        return by_unit(self.run.select(memory=memory), metric)

    def format_mean(self, memory, metric):
        return format_estimate(estimate(self.get_values(memory, metric).values()))

    def format_difference(self, memory, metric, baseline="ctwm"):
        if memory == baseline:
            return ""
        return format_estimate(
            paired_difference(self.get_values(memory, metric), self.get_values(baseline, metric)), "+"
        )


def print_errors(results):
    header = ["memory", "tokens", "tail error", "less CTWM's", "head error", "excess, seen", "excess, unseen"]
    rows = [
        [
            f"`{name}`",
            results.format_mean(name, "memory_tokens"),
            results.format_mean(name, "tail_error"),
            results.format_difference(name, "tail_error"),
            *(
                results.format_mean(name, metric)
                for metric in ("head_error", "seen_excess_error", "unseen_excess_error")
            ),
        ]
        for name in results.memories
    ]
    tail, head = (results.format_mean("ctwm", f"{part}_error_truth") for part in ("tail", "head"))
    print_table(header, [*rows, ["true dynamics", "", tail, "", head, "0", "0"]])


def compare_explore():
    print_errors(Results("graph-world", [*EXPLORERS, "full-history,label=full-history,budget=none"], 32, SEEDS))
    print_errors(Results("graph-world", EXPLORERS, 16, SEEDS))


def compare_large():
    memories = [
        {"name": entry.name, "label": entry.label, "capacity": 500, **entry.options}
        for entry in parse_memories(EXPLORERS, None)
    ]
    print_errors(Results("graph-world-large", [*memories, "ctwm,label=ctwm (no capacity)"], 16, SEEDS[:5]))


def compare_goal():
    memories = ["ctwm", "ctwm,guess=false", "ctwm,plan=false", "topk", "last-outcome", GRAPH, "none"]
    results = Results("graph-world,task=goal", memories, 32, SEEDS[:10])
    print_table(
        ["memory", "goals found", "less CTWM's", "less no memory's"],
        (
            [
                f"`{name}`",
                results.format_mean(name, "reward"),
                *(results.format_difference(name, "reward", baseline) for baseline in ("ctwm", "none")),
            ]
            for name in results.memories
        ),
    )


def compare_worlds():
    def make_row(name, options):
        results = Results(f"graph-world,{options}", ["ctwm", "ctwm,guess=false", GRAPH], 32, SEEDS[:10])
        differences = [results.format_difference(memory, "tail_error") for memory in results.memories[1:]]
        return [name, results.format_mean("ctwm", "tail_error"), *differences]

    directed_graph = nx.DiGraph(nx.scale_free_graph(100, seed=1000))
    directed_graph.remove_edges_from(list(nx.selfloop_edges(directed_graph)))
    nx.add_cycle(directed_graph, range(100))
    with tempfile.TemporaryDirectory() as directory:
        nx.write_edgelist(directed_graph, edges := Path(directory, "edges.txt"), data=False)
        options = ("family=uniform_degree", "family=symmetric", "dynamics=deterministic", "drift=0.1")
        cases = {f"`{entry}`": entry for entry in options} | {"one-way graph": f"graph={edges},directed=true"}
        print_table(
            ["world", "CTWM's tail error", "without guesses, less CTWM's", "Graph Memory's, less CTWM's"],
            (make_row(*case) for case in cases.items()),
        )


def compare_tau():
    results = Results("graph-world", ["ctwm", *(f"ctwm,tau={tau}" for tau in (0.25, 2, "auto"))], 32, SEEDS[:10])
    print_table(
        ["memory", "tokens", "true move shown", "tail error", "less CTWM's"],
        (
            [
                f"`{name}`",
                *(results.format_mean(name, metric) for metric in ("memory_tokens", "shown_rate", "tail_error")),
                results.format_difference(name, "tail_error"),
            ]
            for name in results.memories
        ),
    )


SECTIONS = {
    part.__name__.removeprefix("compare_"): part
    for part in (compare_explore, compare_large, compare_goal, compare_worlds, compare_tau)
}

if __name__ == "__main__":
    for part in sys.argv[1:] or SECTIONS:
        SECTIONS[part]()
