"""Time `ctwm-gym bench` for one user-defined memory: `python -m benchmarks.bench [quick] [full]`."""

import lzma
import subprocess
import sys
from pathlib import Path

from benchmarks.common import extract_games, extract_questions, get_data_path, measure_seconds

EXAMPLES = Path(__file__).parent.parent / "examples"


def time_bench(*arguments):
    command = [Path(sys.executable).with_name("ctwm-gym"), "bench", "--memory", "own_policy:LatestOutcome", *arguments]
    return measure_seconds(subprocess.run, command, cwd=EXAMPLES, check=True, stdout=subprocess.DEVNULL)


def measure_quick():
    print(f"quick: {time_bench('--quick'):.0f} s (target: under 30)")


def measure_full():
    with extract_games() as games, extract_questions() as questions:
        locomo = questions.with_name("locomo.json")
        locomo.write_bytes(lzma.decompress(get_data_path("conversations", "locomo5.json.xz").read_bytes()))
        directory = questions.parent
        for name in ("airline", "retail", "swe", "swe-long"):
            (directory / f"{name}.jsonl").write_bytes(
                lzma.decompress(get_data_path("logs", f"{name}.jsonl.xz").read_bytes())
            )
        data = {"alfworld": games / "put", "longmemeval": questions, "locomo": locomo, "logs": directory}
        long_logs = (f"--logs={directory / name}" for name in ("swe.jsonl", "swe-long.jsonl"))
        duration = time_bench(*(f"--data={name}={path}" for name, path in data.items()), *long_logs)
    print(f"full: {duration:.0f} s (target: under 600 on two cores)")


BENCHMARKS = {"quick": measure_quick, "full": measure_full}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
