"""The figures of docs/results/retention.md.

python -m benchmarks.retention speed
python -m benchmarks.retention learning [--seed-count 5] [--without-ctwm]
python -m benchmarks.retention transfer
python -m benchmarks.retention chat
python -m benchmarks.retention ppo
"""

import runpy
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median, stdev

import gymnasium as gym
import numpy as np
import typer

from benchmarks.common import get_data_path, measure_frozen_lake_step, print_table
from ctwm_gym.chat import ChatMemory
from ctwm_gym.envs.logs import steps_with_needs
from ctwm_gym.retention import (
    FEATURE_NAMES,
    REFERENCE_POLICIES,
    PriorityNetwork,
    RetentionMemory,
    evaluate_policy,
    iter_steps,
    make_reference_policy,
)
from ctwm_gym.wrappers import MemoryWrapper

BUDGETS = {"swe": 1024, "swe-long": 4096, "data-analysis": 1024, "retail": 512, "airline": 512, "textworld": 128}
NETWORK_DIRECTORY = Path("runs/retention-benchmark")
app = typer.Typer()


def get_log_options(log, split):
    return {"path": get_data_path("logs", f"{log}.jsonl.xz"), "split": split}


def make_env(log, split):
    return gym.make("CTWM-Retention-v0", budget=BUDGETS[log], **get_log_options(log, split))


def count_by_task(env, policy):
    """Return a row for each task: its steps whose needs were shown, and its steps with a need."""
    tasks = gym.make("CTWM-Logs-v0", **get_log_options("swe", "test")).unwrapped.log.tasks
    counts = {task: np.zeros(2) for task in tasks.values()}
    for step in iter_steps(env, policy):
        counts[tasks[step["episode"]]] += step["reward"], step["need_count"] > 0
    return np.array(list(counts.values()))


def format_difference(counts, other_counts):
    """Return the difference in points, with a 95% bootstrap interval over tasks."""
    differences, totals = counts[:, 0] - other_counts[:, 0], counts[:, 1]
    samples = np.random.default_rng(0).integers(len(totals), size=(10_000, len(totals)))
    low, high = np.percentile(100 * differences[samples].sum(axis=1) / totals[samples].sum(axis=1), [2.5, 97.5])
    return f"{100 * differences.sum() / totals.sum():+.1f} ({low:+.1f} to {high:+.1f})"


def measure_wrapper(log, policy):
    logs = gym.make("CTWM-Logs-v0", **get_log_options(log, "test"))
    return fmean(not step.missed for step in steps_with_needs(MemoryWrapper(logs, policy, budget=BUDGETS[log])))


@app.command("learning")
def measure_learning(seed_count: int = 5, without_ctwm: bool = False):
    """Train the example on swe, with or without the features that CTWM's fitted model computes."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_retention.py"))
    train_env, validation_env, test_env = (make_env("swe", split) for split in ("train", "validation", "test"))
    names = [name for name in FEATURE_NAMES if not (without_ctwm and "ctwm" in name)]
    NETWORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    counts = {name: count_by_task(test_env, name) for name in REFERENCE_POLICIES}
    seed_counts = []
    for seed in range(seed_count):
        start = time.process_time()
        network, _ = example["train_network"](train_env, validation_env, seed, feature_names=names)
        network.save(NETWORK_DIRECTORY / f"{'without-ctwm' if without_ctwm else 'seed'}-{seed}.json")
        seed_counts.append(count_by_task(test_env, network))
        counts[f"seed {seed}"] = seed_counts[-1]
        print(f"seed {seed}: {time.process_time() - start:.0f} CPU seconds", flush=True)
    counts["mean of seeds"] = np.mean(seed_counts, axis=0)
    print(f"{len(counts['fifo'])} test tasks, {counts['fifo'][:, 1].sum():.0f} steps with a need")
    recalls = {name: each[:, 0].sum() / each[:, 1].sum() for name, each in counts.items()}
    gap = recalls["oracle"] - recalls["fifo"]
    print_table(
        ["policy", "needed recall", "share of the gap", "less ctwm"],
        (
            [
                name,
                f"{recall:.1%}",
                f"{(recall - recalls['fifo']) / gap:.0%}",
                format_difference(counts[name], counts["ctwm"]),
            ]
            for name, recall in recalls.items()
        ),
    )


@app.command("transfer")
def measure_transfer(logs: str = ",".join(BUDGETS)):
    """Score the networks that `learning` saved on the test tasks of each log."""
    paths = sorted(NETWORK_DIRECTORY.glob("seed-*.json"))

    def measure_log(log):
        env = make_env(log, "test")
        references = [evaluate_policy(env, name) for name in REFERENCE_POLICIES]
        recalls = [100 * evaluate_policy(env, PriorityNetwork.load(path)) for path in paths]
        cells = [f"{100 * recall:.1f}" for recall in (*references, measure_wrapper(log, "ctwm"))]
        return [log, BUDGETS[log], *cells, f"{fmean(recalls):.1f} ± {stdev(recalls):.1f}"]

    print_table(
        ["log", "budget", *REFERENCE_POLICIES, "CTWMMemory", "trained on swe"], map(measure_log, logs.split(","))
    )


@app.command("chat")
def measure_chat():
    """Score the first saved network in ChatMemory and the wrapper, on the test tasks of swe. It needs LangChain."""
    from benchmarks.chat import measure_methods, time_call

    memory = RetentionMemory(NETWORK_DIRECTORY / "seed-0.json")
    methods = {"trained": lambda: partial(time_call, ChatMemory(BUDGETS["swe"], memory).compact)}
    summaries = measure_methods("swe", "test", methods)
    print(f"ChatMemory: {summaries['trained'][0]:.1f}%", flush=True)
    print(f"wrapper: {measure_wrapper('swe', memory):.1%}")


@app.command("ppo")
def measure_ppo(step_count: int = 6144):
    """Train Stable-Baselines3's PPO with its defaults, and run the model as a memory. It needs the `rl` extra."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_checker import check_env

    check_env(make_env("swe", "validation").unwrapped)
    test_env = make_env("swe", "test")
    model = PPO("MultiInputPolicy", make_env("swe", "train"), seed=0, device="cpu")

    def compute_action(observation):
        return model.predict(observation, deterministic=True)[0]

    print(f"before training: {evaluate_policy(test_env, compute_action):.1%}", flush=True)
    model.learn(step_count)
    print(f"after {step_count} steps: {evaluate_policy(test_env, compute_action):.1%}", flush=True)
    print(f"as a memory: {measure_wrapper('swe', RetentionMemory(model)):.1%}")


def time_steps(env, actions_by_episode):
    """Return the seconds per step of replaying the actions, without resets."""
    seconds = 0.0
    for name, actions in actions_by_episode.items():
        env.reset(options={"episode": name})
        start = time.perf_counter()
        for action in actions:
            env.step(action)
        seconds += time.perf_counter() - start
    return seconds / sum(map(len, actions_by_episode.values()))


def time_vector(mode, env_count=2, step_count=1000):
    """Return the steps per second of a vector environment whose episodes are cached, with its resets."""
    envs = gym.make_vec("CTWM-Retention-v0", env_count, mode, budget=1024, **get_log_options("swe", "validation"))
    for name in envs.get_attr("episode_names")[0]:
        envs.reset(options={"episode": name})
    actions = np.random.default_rng(0).uniform(-1, 1, (step_count, *envs.action_space.shape)).astype(np.float32)
    start = time.perf_counter()
    for action in actions:
        envs.step(action)
    seconds = time.perf_counter() - start
    envs.close()
    return env_count * step_count / seconds


@app.command("speed")
def measure_speed():
    """Time the validation tasks of swe at 1,024 tokens. Run it on an idle machine."""
    env, rows = make_env("swe", "validation"), []
    names = env.unwrapped.episode_names
    env.reset(options={"episode": names[0]})  # Load the compiled kernels.
    for label in ("first", "cached"):
        start = time.perf_counter()
        for name in names[1:]:
            env.reset(options={"episode": name})
        print(f"{label} reset: {1000 * (time.perf_counter() - start) / len(names[1:]):.2f} ms")
    for policy in ("random", "fifo", "ctwm"):
        actions = {name: [] for name in names}
        for step in iter_steps(env, make_reference_policy(policy, env)):
            actions[step["episode"]].append(step["action"])
        pairs = [(time_steps(env, actions), measure_frozen_lake_step(20_000)) for _ in range(3)]
        ratio = median(seconds / reference for seconds, reference in pairs)
        rows.append(
            [f"one environment, {policy} actions", f"{1 / median(pair[0] for pair in pairs):,.0f}", f"{ratio:.0f}"]
        )
    rows += [[f"{mode} vector of 2, random actions", f"{time_vector(mode):,.0f}", ""] for mode in ("sync", "async")]
    print_table(["case", "steps a second", "FrozenLake steps"], rows)


if __name__ == "__main__":
    app()
