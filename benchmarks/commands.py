"""Start-up, and every command that needs no network, at its usual size and at ten times it.

python -m benchmarks.commands

This process imports nothing heavy, since a child's peak memory starts from its parent's.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.common import extract_games, extract_questions, print_table

PROGRAM = str(Path(sys.executable).with_name("ctwm-gym"))
_IMPORTS = """
from time import perf_counter as now
start = now()
import gymnasium
middle = now()
import ctwm_gym
print(middle - start, now() - middle)
"""


def run_command(*command):
    """Return the duration in seconds, and the peak MB of the largest process."""
    start = perf_counter()
    process = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit(f"Failed: {command}")
    return perf_counter() - start, usage.ru_maxrss / 1024


def measure_startup():
    timings = [subprocess.check_output([sys.executable, "-c", _IMPORTS]).split() for _ in range(9)]
    gymnasium, package = (min(map(float, column)) for column in zip(*timings, strict=True))
    help_seconds = min(run_command(PROGRAM, "--help")[0] for _ in range(9))
    cases = {
        "`import gymnasium`": gymnasium,
        "`import ctwm_gym` after it": package,
        "`ctwm-gym --help`, whole": help_seconds,
    }
    print_table(
        ["best of 9", "ms", "of Gymnasium's import"],
        [[name, f"{elapsed * 1e3:.1f}", f"{elapsed / gymnasium:.3f}"] for name, elapsed in cases.items()],
    )


def measure_commands(directory, games, questions):
    rng = random.Random(0)
    for scale in (1, 10):
        counts = (str(int(rng.paretovariate(1.1))) for _ in range(6000 * scale))
        (directory / f"counts{scale}.txt").write_text("\n".join(counts))
    run_command(PROGRAM, "audit", directory / "counts1.txt")  # Warms the numba cache.

    def make_compare_arguments(scale):
        return ["compare", "--memory", "ctwm,graph", "--seeds", 3, "--steps", 2000 * scale]

    def make_data_arguments(name, path, scale):
        return ["compare", "--env", name, "--data", path, "--episodes", 13 * scale]

    cases = {
        "`compare`, 2 memories, 3 seeds, 2,000 steps": make_compare_arguments,
        "the same with `--out`": lambda scale: [*make_compare_arguments(scale), "--out", directory / f"run{scale}"],
        "`replay` of it": lambda scale: ["replay", directory / f"run{scale}"],
        "`audit` of it": lambda scale: ["audit", directory / f"run{scale}"],
        "`report` of it": lambda scale: ["report", directory / f"run{scale}"],
        "`audit`, 6,000 counts": lambda scale: ["audit", directory / f"counts{scale}.txt"],
        "`compare`, 13 ALFWorld games": lambda scale: make_data_arguments("alfworld", games / "put", scale),
        "`compare`, 13 LongMemEval questions": lambda scale: make_data_arguments("longmemeval", questions, scale),
        "`study ablation`, 2,000 steps": lambda scale: ["study", "ablation", "--seeds", 2, "--steps", 2000 * scale],
    }

    def format_cell(arguments):
        return "{:.1f} ({:.0f})".format(*run_command(PROGRAM, *arguments))

    print_table(["command", "seconds (MB)"], [["`compare` with no arguments", format_cell(["compare"])]])
    print_table(
        ["command", "seconds (MB)", "at ten times the size"],
        ([name, format_cell(arguments(1)), format_cell(arguments(10))] for name, arguments in cases.items()),
    )


if __name__ == "__main__":
    measure_startup()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        extract_games() as games,
        extract_questions() as questions,
    ):
        measure_commands(Path(temporary_directory), games, questions)
