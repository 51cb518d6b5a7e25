"""A step of every memory on every environment, the monitors, vector envs, and saving.

python -m benchmarks.steps targets|memories|interfaces

Each case of `memories` and `interfaces` runs in a separate process, and the MB are its peak increase in memory.
"""

import random
import resource
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter

import gymnasium as gym

from benchmarks.common import extract_games, extract_questions, measure_frozen_lake_step, measure_seconds, print_table
from benchmarks.longmemeval import repeat_questions
from ctwm_gym.agents import RandomAgent, run_episode
from ctwm_gym.memory import POLICIES
from ctwm_gym.wrappers import CTWMMemory, MemoryWrapper, TailErrorMonitor, TokenMonitor, VisitCountMonitor

SEED = 3000


def make_graph_world(scale=1, **options):
    return gym.make("CTWM-GraphWorld-v0", n_states=100 * scale, max_episode_steps=2000 * scale, **options)


def time_steps(env, info, steps, rng):
    """Return the seconds per step, including action sampling, and the last info. Stops at the end of the episode."""
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
    start, step_count, is_done = perf_counter(), 0, False
    while step_count < steps and not is_done:
        actions = info["admissible_actions"] or ("",)
        choice = int(rng.random() * len(actions))
        _, _, terminated, truncated, info = env.step(choice if is_discrete else actions[choice])
        step_count, is_done = step_count + 1, terminated or truncated
    return (perf_counter() - start) / step_count, info


def time_episodes(env, count):
    """Return the median over `count` episodes of the seconds per step."""
    return median(time_steps(env, env.reset(seed=SEED + n)[1], 10**9, random.Random(n))[0] for n in range(count))


def measure_targets():
    ctwm_seconds, frozen_lake_seconds = (
        time_episodes(CTWMMemory(make_graph_world()), 15),
        median(measure_frozen_lake_step() for _ in range(3)),
    )
    env, rng = CTWMMemory(gym.make("CTWM-GraphWorld-v0", n_states=100_000, max_episode_steps=-1)), random.Random(0)
    _, info = env.reset(seed=SEED)
    windows = []
    for skipped in (5_000, 980_000):
        _, info = time_steps(env, info, skipped, rng)
        window, info = time_steps(env, info, 10_000, rng)
        windows.append(window)
    print_table(
        ["a CTWM step on Graph World", "us", "against", "us", "ratio"],
        [
            [
                name,
                f"{duration * 1e6:.1f}",
                reference_name,
                f"{reference_duration * 1e6:.1f}",
                f"{duration / reference_duration:.2f}",
            ]
            for name, duration, reference_name, reference_duration in (
                ("100 states", ctwm_seconds, "a FrozenLake-v1 step", frozen_lake_seconds),
                ("100,000 states, around step 1,000,000", windows[1], "around step 10,000", windows[0]),
            )
        ],
    )


def measure_memories():
    with extract_games() as games, extract_questions() as questions:
        with get_context("fork").Pool(1) as pool:
            files = {
                n: pool.apply(repeat_questions, (questions, questions.with_name(f"{n}.json"), 1e7, n)) for n in (1, 10)
            }
        worlds = {
            "Graph World": make_graph_world,
            "goal task": lambda scale: make_graph_world(scale, task="goal"),
            "ALFWorld": lambda scale: gym.make(
                "CTWM-ALFWorld-v0", data_dir=games / "put", max_episode_steps=50 * scale
            ),
            "LongMemEval": lambda scale: gym.make("CTWM-LongMemEval-v0", path=files[scale]),
            "Taxi": lambda scale: gym.make("Taxi-v4", max_episode_steps=200 * scale),
        }

        def measure_case(name, make_env):
            return measure_at_two_scales(
                lambda scale: time_episodes(MemoryWrapper(make_env(scale), name), 5 if scale == 1 else 1) * 1e6
            )

        print_table(
            ["us a step (MB), usual / ten times", *worlds],
            ([f"`{name}`", *(measure_case(name, make_env) for make_env in worlds.values())] for name in POLICIES),
        )


def measure_interfaces():
    def make_monitored_env(scale):
        return TokenMonitor(VisitCountMonitor(TailErrorMonitor(CTWMMemory(make_graph_world(scale)))))

    def time_agent(scale):
        env = make_monitored_env(scale)
        return measure_seconds(run_episode, env, RandomAgent(), seed=SEED) / (2000 * scale)

    def time_vector_env(mode, scale):
        envs = gym.make_vec("CTWM-GraphWorld-v0", 2, mode, wrappers=[CTWMMemory], n_states=100 * scale)
        envs.reset(seed=SEED)
        return measure_seconds(lambda: [envs.step(("a0", "a0")) and None for _ in range(2000 * scale)]) / (4000 * scale)

    def time_persistence(method, scale):
        env = CTWMMemory(make_graph_world(scale))
        time_episodes(env, 1)
        with tempfile.TemporaryDirectory() as directory:
            env.save(path := Path(directory, "memory.json"))
            return measure_seconds(getattr(env, method), path)

    cases = {
        "reset to a new world, ms": lambda scale: 1e3 * measure_seconds(make_graph_world(scale).reset, seed=SEED),
        "bare step, us": lambda scale: 1e6 * time_episodes(make_graph_world(scale), 3),
        "CTWM step with three monitors, us": lambda scale: 1e6 * time_episodes(make_monitored_env(scale), 3),
        "the same by `run_episode`, reset included, us": lambda scale: 1e6 * time_agent(scale),
        "CTWM step in a sync vector of 2, us": lambda scale: 1e6 * time_vector_env("sync", scale),
        "in an async one, us": lambda scale: 1e6 * time_vector_env("async", scale),
        "save, ms": lambda scale: 1e3 * time_persistence("save", scale),
        "load, ms": lambda scale: 1e3 * time_persistence("load", scale),
    }
    print_table(
        ["Graph World", "time (MB), usual / ten times"],
        ([name, measure_at_two_scales(job)] for name, job in cases.items()),
    )


def _get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure_at_two_scales(job):
    context = get_context("fork")
    results = context.SimpleQueue()

    def measure(scale):
        result, before = "failed", _get_peak_megabytes()
        try:
            result = f"{job(scale):,.0f} ({_get_peak_megabytes() - before:.0f})"
        finally:
            results.put(result)

    for scale in (1, 10):
        process = context.Process(target=measure, args=(scale,))
        process.start()
        process.join()
    return f"{results.get()} / {results.get()}"


PARTS = {
    part.__name__.removeprefix("measure_"): part for part in (measure_targets, measure_memories, measure_interfaces)
}

if __name__ == "__main__":
    PARTS[sys.argv[1]]()  # One part per process, since a reused heap would hide memory growth.
