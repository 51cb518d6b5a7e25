"""How `audit` grows with a run's steps, and what it costs to reject an oversized edge list.

python -m benchmarks.growth_of_files

The target for `audit` is at most 15 times the time and memory for ten times the steps.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.commands import run_command
from benchmarks.common import print_table

COMMAND = (sys.executable, "-c", "from ctwm_gym.cli import main; main()")
_REJECTION_SCRIPT = """
import sys
from ctwm_gym.envs.graph_world import GraphWorldEnv
try:
    GraphWorldEnv(graph=sys.argv[1])
except ValueError as error:
    sys.exit("nodes" not in str(error))
sys.exit("The file was not rejected.")
"""


def measure_audit(directory):
    for steps in (2000, 20_000):
        run_command(*COMMAND, "compare", "--steps", steps, "--out", directory / str(steps))
    run_command(*COMMAND, "audit", directory / "2000")  # Warm the numba cache.
    for unit in ("reads", "states"):
        baseline, large = (
            run_command(*COMMAND, "audit", directory / steps, "--unit", unit) for steps in ("2000", "20000")
        )
        ratios = f"{large[0] / baseline[0]:.1f} ({large[1] / baseline[1]:.1f})"
        yield [unit, *("{:.1f} ({:.0f})".format(*cost) for cost in (baseline, large)), ratios]


def measure_rejection(directory):
    path = directory / "edges.txt"
    for edges in (1_500_000, 15_000_000):
        with path.open("w") as file:
            file.writelines(f"{node} {node + 1}\n" for node in range(edges))
        cost = run_command(sys.executable, "-c", _REJECTION_SCRIPT, path)
        yield [f"{edges:,}", f"{path.stat().st_size / 2**20:.0f}", "{:.1f} ({:.0f})".format(*cost)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print_table(["edges", "MB on disk", "seconds (MB) to reject"], measure_rejection(Path(directory)))
        header = ["`audit` of the default run", "seconds (MB)", "at ten times the steps", "ratio"]
        print_table(header, measure_audit(Path(directory)))
