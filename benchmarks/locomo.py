"""The time that `ctwm-gym compare` takes on all of LoCoMo, with one worker. The target is 15 s for a memory.

python -m benchmarks.locomo [locomo10.json]

With no file, it runs the five conversations of the test data twice each, which is the official file's size.
"""

import json
import lzma
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import get_data_path, measure_seconds, print_table

MEMORIES = ("ctwm", "topk", "bm25", "graph", "none")


def write_doubled_sample(path):
    samples = json.loads(lzma.decompress(get_data_path("conversations", "locomo5.json.xz").read_bytes()))
    path.write_text(json.dumps([sample | {"sample_id": number} for number, sample in enumerate(samples * 2)]))
    return path


def run_compare(path, memory):
    arguments = ["compare", "--env", "locomo", "--data", path, "--memory", memory, "--workers", "1"]
    subprocess.run([Path(sys.executable).with_name("ctwm-gym"), *arguments], check=True, stdout=subprocess.DEVNULL)


def main():
    with tempfile.TemporaryDirectory() as directory:
        path = sys.argv[1] if len(sys.argv) > 1 else write_doubled_sample(Path(directory, "locomo.json"))
        print_table(
            ["memory", "seconds"], ([name, f"{measure_seconds(run_compare, path, name):.1f}"] for name in MEMORIES)
        )


if __name__ == "__main__":
    main()
