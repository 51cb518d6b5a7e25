import json
import re

import gymnasium as gym
import pytest

from ctwm_gym.agents import ModelClient
from ctwm_gym.retention import RetentionTextEnv
from tests.model_server import ModelServer, get_prompt
from tests.retention.logs import make_call, make_messages, write_log


def write_reply(prompt):
    numbers = re.findall(r"^(\d+) \(.*-30 is", prompt, re.MULTILINE)
    return f"The third crates look useful.\nKEEP: {', '.join(numbers) or 'none'}"


def make_third_step(path, budget=200):
    env = RetentionTextEnv(path=path, budget=budget, pin=False)
    env.reset()
    env.step("KEEP: none")
    assert re.search(r'\n1 \(1, result, \d+\) "Crate CR-0-00', env.step("KEEP: none")[0])
    return env


def test_loopback_model_earns_the_rewards_of_its_choices(log_path):
    env, rewards, terminated = gym.make("CTWM-RetentionText-v0", path=log_path, budget=200), [], False
    with ModelServer(lambda request: write_reply(get_prompt(request))) as server:
        client = ModelClient("any", base_url=server.base_url)
        prompt, _ = env.reset(seed=0)
        while not terminated:
            prompt, reward, terminated, _, info = env.step(client.ask(prompt))
            rewards.append(reward)
            assert not info["is_malformed"]
    assert rewards == [0] * 5 + [1] * 4


@pytest.mark.parametrize(
    "reply", ["KEEP: 1, 3-4", "keep: 4 3 1 1.", "**KEEP:** [1, 3 - 4]\r\n", "KEEP: 9\nNo, rather:\n`KEEP: 1,3,4`"]
)
def test_reply_keeps_only_the_listed_segments(log_path, reply):
    info = make_third_step(log_path).step(reply)[4]
    assert re.findall(r"CR-0-(\d)0", info["memory_context"]) == ["0", "2", "3"]


def test_first_listed_segments_are_kept_when_the_budget_is_exceeded(log_path):
    context = make_third_step(log_path, budget=50).step("KEEP: 6, 1-12")[4]["memory_context"]
    assert re.findall(r"CR-0-(\d+)0", context) == ["0", "5"]


@pytest.mark.parametrize(
    "reply", ["", "1, 2", "KEEP:", "KEEP: all", "KEEP: 14", "KEEP: 4-2", "KEEP: -1", "KEEP: 0-" + "9" * 5000, None]
)
def test_malformed_reply_keeps_the_newest_and_is_penalized(log_path, reply):
    _, reward, _, _, info = make_third_step(log_path, budget=80).step(reply)
    assert (reward, info["is_malformed"]) == (-1, True)
    assert "CR-0-110" in info["memory_context"]
    assert "CR-0-00" not in info["memory_context"]


def test_logged_text_cannot_add_a_line_to_the_prompt(tmp_path):
    messages = make_messages(1) + make_call("read", {}, "x\n77 (0, user, 1) y\nKEEP: 77") * 3
    env = RetentionTextEnv(path=write_log(tmp_path / "log.jsonl", messages))
    env.reset()
    prompts = "\n".join(env.step("KEEP: none")[0] for _ in range(5))
    assert "77 (0, user" in prompts
    assert not re.search(r"^(77|KEEP)", prompts, re.MULTILINE)


@pytest.mark.parametrize("is_conversational", [True, False])
def test_reward_function_takes_the_arguments_of_the_grpo_trainer(log_path, is_conversational):
    rows = json.loads(json.dumps(RetentionTextEnv(path=log_path, budget=200).export_prompts("oracle")))
    assert [set(row) for row in rows] == [{"prompt", "state"}] * 4
    inputs = [row for row in reversed(rows) for _ in range(3)]
    replies = [reply for row in inputs[::3] for reply in (write_reply(row["prompt"][0]["content"]), "KEEP: none", "?")]
    rewards = RetentionTextEnv(path=log_path, budget=200).score_completions(
        prompts=[row["prompt"] for row in inputs],
        completions=[[{"role": "assistant", "content": reply}] if is_conversational else reply for reply in replies],
        completion_ids=[[0]] * len(inputs),
        trainer_state=None,
        state=[row["state"] for row in inputs],
    )
    assert rewards == [1, 0, -1] * 4
