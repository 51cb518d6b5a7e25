"""The random-walk study's speed.

python -m benchmarks.random_walk          a step of its walks against a FrozenLake-v1 step, in the same run
python -m benchmarks.random_walk study    the whole study with its audits, on every core
"""

import sys
import time
from statistics import fmean

from benchmarks.common import measure_frozen_lake_step, print_table
from ctwm_gym.experiments.planner import make_plan
from ctwm_gym.experiments.studies import STUDIES, Settings, run_study
from ctwm_gym.experiments.studies.accesses import trace_walk

STEPS = 100_000


def measure_steps():
    """Time one seed of each world, including world generation, the agent, the store, retrieval and the trace."""
    timings = {}
    for job in make_plan(STUDIES["random-walk"].sweep(Settings(seeds=1, steps=STEPS))["main"]).jobs():
        start = time.perf_counter()
        trace_walk(job)
        timings[job.cell.env.label] = (time.perf_counter() - start) / STEPS, measure_frozen_lake_step()
    timings["mean"] = tuple(map(fmean, zip(*timings.values(), strict=True)))
    print_table(
        ["world", "ours, us a step", "FrozenLake-v1, us a step", "FrozenLake steps a step"],
        [
            [
                name,
                f"{walk_seconds * 1e6:.1f}",
                f"{reference_seconds * 1e6:.1f}",
                f"{walk_seconds / reference_seconds:.2f}",
            ]
            for name, (walk_seconds, reference_seconds) in timings.items()
        ],
    )


def measure_study():
    start = time.perf_counter()
    findings = run_study("random-walk")
    print_table(["study", "seconds, with the audits"], [[findings.setup[0], f"{time.perf_counter() - start:.0f}"]])


if __name__ == "__main__":
    measure_study() if sys.argv[1:] == ["study"] else measure_steps()
