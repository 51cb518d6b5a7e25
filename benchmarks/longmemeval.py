"""LongMemEval's speed: a whole question against bm25s, and opening a file. benchmarks/locomo.py times LoCoMo.

python -m benchmarks.longmemeval           times the sample
python -m benchmarks.longmemeval --dense   also times a first question with an embedder and an empty cache
python -m benchmarks.longmemeval --large   also runs a file of M's size (2.7 GB of temporary files) for peak memory
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from statistics import fmean
from unittest.mock import patch

import bm25s
import gymnasium as gym
import Stemmer

from benchmarks.common import extract_questions, measure_seconds, print_table
from benchmarks.conversation_fit import EMBEDDER
from ctwm_gym.envs.longmemeval import QuestionFile
from ctwm_gym.io.json_scan import scan_json
from ctwm_gym.wrappers import CTWMMemory

S_BYTES, M_BYTES = 277e6, 2.7e9
HISTORIES_IN_M = 10
DENSE_QUESTIONS = 10
STEMMER = Stemmer.Stemmer("english")
# VmHWM is this process's own peak. ru_maxrss would start from its parent's.
PEAK_MEMORY_SCRIPT = """
import re, sys, gymnasium as gym
from ctwm_gym.wrappers import CTWMMemory
env = CTWMMemory(gym.make("CTWM-LongMemEval-v0", path=sys.argv[1]))
for options in env.unwrapped.episodes():
    env.reset(options=options)
    while not env.step("next")[2]:
        pass
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def compute_bm25s_scores(texts, question):
    """Return each text's score by the bm25s library, stemmed and without stop words."""
    index = bm25s.BM25()
    index.index(bm25s.tokenize(list(texts), stemmer=STEMMER, show_progress=False), show_progress=False)
    (query,) = bm25s.tokenize(question, stemmer=STEMMER, return_ids=False, show_progress=False)
    return index.get_scores(query or [""])


def run_episode(env, options):
    env.reset(options=options)
    while not env.step("next")[2]:
        pass


def repeat_questions(source, target, size, histories):
    """Write a file of `size` bytes, each question with `histories` distinct histories of `source` joined."""
    records = [record.value for record in scan_json(source)]
    with target.open("w") as file:
        number = 0
        while file.tell() < size:
            joined = [records[(number + n) % len(records)] for n in range(histories)]
            record = joined[0] | {"question_id": f"q{number}"}
            for field in ("haystack_dates", "haystack_session_ids", "haystack_sessions"):
                record[field] = [item for each in joined for item in each[field]]
            file.write(("," if number else "[") + json.dumps(record))
            number += 1
        file.write("]")
    return target


def measure_questions(name, path):
    env = CTWMMemory(gym.make("CTWM-LongMemEval-v0", path=path))

    ctwm_seconds, bm25s_seconds = [], []
    for options in env.unwrapped.episodes():
        ctwm_seconds.append(measure_seconds(run_episode, env, options))
        question = env.unwrapped.question
        texts = tuple(turn.text for session in question.sessions for turn in session.turns)
        bm25s_seconds.append(measure_seconds(compute_bm25s_scores, texts, question.text))
    return [
        name,
        len(ctwm_seconds),
        f"{1000 * fmean(bm25s_seconds):.1f}",
        f"{1000 * fmean(ctwm_seconds):.1f}",
        f"{sum(bm25s_seconds) / sum(ctwm_seconds):.1f}x",
    ]


def measure_dense(path):
    env = CTWMMemory(gym.make("CTWM-LongMemEval-v0", path=path), embedder=EMBEDDER)
    cold_seconds, warm_seconds = [], []
    for options in env.unwrapped.episodes()[:DENSE_QUESTIONS]:
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, CTWM_GYM_CACHE=cache):
            cold_seconds.append(measure_seconds(run_episode, env, options))
            warm_seconds.append(measure_seconds(run_episode, env, options))
    return [EMBEDDER, f"{fmean(cold_seconds):.2f}", f"{fmean(warm_seconds):.3f}"]


def measure_opening(name, path):
    return [name, f"{measure_seconds(QuestionFile, path):.2f}", f"{measure_seconds(QuestionFile, path):.4f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--dense", action="store_true")
    options = parser.parse_args()
    large = options.large
    with extract_questions() as path, patch.dict(os.environ, CTWM_GYM_CACHE=str(path.parent)):
        repeated_path = path.with_name("repeated.json")
        print("Ours reads the question from the file, steps through its history and writes the prompt.\n")
        print_table(
            ["history", "questions", "bm25s, ms", "CTWMMemory, ms", "speed-up"],
            [
                measure_questions("S", path),
                measure_questions("ten of S", repeat_questions(path, repeated_path, 1e8, HISTORIES_IN_M)),
            ],
        )
        if options.dense:
            print_table(["embedder", "first time, s", "from the cache, s"], [measure_dense(path)])
        openings = [measure_opening("277 MB, as S", repeat_questions(path, repeated_path, S_BYTES, 1))]
        if large:
            openings.append(
                measure_opening("2.7 GB, as M", repeat_questions(path, repeated_path, M_BYTES, HISTORIES_IN_M))
            )
        print_table(["file", "first opening, s", "later, s"], openings)
        if large:
            repeated_path.touch()  # So that indexing counts too.
            peak = subprocess.run(
                [sys.executable, "-c", PEAK_MEMORY_SCRIPT, repeated_path], check=True, stdout=subprocess.PIPE
            ).stdout
            print(f"Peak memory to open 2.7 GB and play every question: {int(peak) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
