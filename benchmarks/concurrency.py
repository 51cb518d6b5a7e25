"""Throughput of 32 concurrent episodes against a loopback server that takes 200 ms a call.

python -m benchmarks.concurrency

The server runs in a separate process. The baseline is the bare `openai` client in 32 threads, with no environment,
memory, cache or journal. The runner's time is that of the whole `run_experiment` call, excluding imports.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import openai

from benchmarks.common import print_table
from ctwm_gym.experiments import Cap, Execution, Spec, run_experiment
from tests.model_server import ModelServer

DELAY = 0.2
EPISODES = 32
STEPS = 50


def serve_model(parent: Connection) -> None:
    with ModelServer(delay=DELAY) as server:
        parent.send(server.base_url)
        parent.recv()


def run_bare_client(url: str) -> int:
    def run_episode(_: int) -> int:
        for _ in range(STEPS):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Actions: a0"}])
        return STEPS

    with openai.OpenAI(base_url=url, api_key="none") as client, ThreadPoolExecutor(EPISODES) as pool:
        return sum(pool.map(run_episode, range(EPISODES)))


def run_grid(url: str, memory: str) -> int:
    spec = Spec(memories=memory, seeds=EPISODES, steps=STEPS, model="m", base_url=url)
    with tempfile.TemporaryDirectory() as directory:
        execution = Execution(concurrency=EPISODES, cache=Path(directory, "cache"), cap=Cap(tokens=10**9))
        return run_experiment(spec, Path(directory, "run"), execution).spent.calls


def measure_throughput(name: str, job: Callable[[], int]) -> list[str]:
    wall, cpu = time.perf_counter(), time.process_time()
    calls = job()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    ideal = EPISODES / DELAY
    return [name, str(calls), f"{calls / wall:.1f}", f"{calls / wall / ideal:.1%}", f"{1000 * cpu / calls:.2f}"]


def main() -> None:
    local, remote = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve_model, args=(remote,), daemon=True)
    server.start()
    url = local.recv()
    _ = openai.OpenAI(base_url=url, api_key="none").chat  # It imports its resources when they are first used.
    jobs = {"bare `openai` client": partial(run_bare_client, url)}
    jobs |= {
        f"runner, {name}, with run directory, cache and cap": partial(run_grid, url, name)
        for name in ("ctwm", "full-history")
    }
    rows = [measure_throughput(name, job) for name, job in jobs.items()]
    local.send(None)
    server.join()
    print_table(["32 at once", "calls", "calls a second", "of the ideal", "CPU ms a call"], rows)


if __name__ == "__main__":
    main()
