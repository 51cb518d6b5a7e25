import re
import runpy
from pathlib import Path

import gymnasium as gym
import pytest

from ctwm_gym.envs.logs import needed_recall
from ctwm_gym.wrappers import CTWMMemory

pytest.importorskip("stable_baselines3", reason="the example needs the rl extra")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / "train_controller.py"))


def test_reward_is_needed_recall_minus_the_token_price(example):
    memory = CTWMMemory(gym.make("CTWM-Logs-v0"), budget=example["BUDGETS"][4])
    env = example["BudgetControl"](None, list(memory.unwrapped.log.names))
    returns, recall, _ = example["evaluate"](env, example["always"](4))
    assert 0 < recall == needed_recall(memory) < 1
    env.reset(options={"episode": env.episodes[0]})
    expected, terminated = 0, False
    while not terminated:
        *_, terminated, _, info = env.step(4)
        expected += info["met"] - info["tokens"] / 1000
    assert returns[env.episodes[0]] == pytest.approx(expected)


def test_the_library_accepts_the_environment_and_trains_on_it(example, capsys):
    from stable_baselines3.common.env_checker import check_env

    check_env(example["BudgetControl"](None, ["parcels-0"]))
    example["main"](training_steps=512)
    printed = capsys.readouterr().out
    fixed, learned = map(float, re.findall(r"return (-?[\d.]+),", printed))
    assert float(re.search(r"budget's: (\S+)", printed)[1]) == pytest.approx(learned - fixed, abs=0.02)
