import json
import re

import gymnasium as gym
import pytest

from ctwm_gym.agents import ModelClient
from ctwm_gym.envs.logs import measure_reader_accuracy, needed_recall
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Cap, Execution, RunStoppedError, Spec, compare, dry_run, replay, run_experiment
from ctwm_gym.memory import Policy, Recall
from ctwm_gym.reader import check_reader, mask_needs
from ctwm_gym.wrappers import MemoryWrapper
from tests.envs.logs.helpers import make_calls, make_reply, make_user, write_log
from tests.model_server import OVERFLOW, QUOTA, ModelServer, get_prompt


class Paraphraser(Policy):
    """Keeps each order id in its own words."""

    def reset(self, seed):
        super().reset(seed)
        self.ids = []

    def observe(self, action, percept):
        self.ids += re.findall(r"W\d+", percept.cue or "")

    def recall(self, percept, budget):
        text = "".join(f"\nThey own {each}" for each in self.ids)
        return Recall(text, budget.count(text), ())


def copy_order_id(request):
    return "1: " + next(iter(re.findall(r"W\d+", request["messages"][-1]["content"])), "unknown")


@pytest.fixture
def server():
    with ModelServer(copy_order_id) as server:
        yield server


@pytest.fixture
def log_path(tmp_path):
    def make_messages(order):
        opening = [make_user(f"Please look at my order {order} for me."), make_reply("It is late.")]
        return [*opening, make_user("Cancel it."), make_calls({"order": order}, content=f"Cancelling {order.lower()}.")]

    return write_log(tmp_path, [make_messages(f"W{number}471") for number in range(3)])


def make_spec(server, log_path, **settings):
    memories = [{"name": Paraphraser, "label": "paraphraser"}]
    return Spec(envs="logs", data=log_path, memories=memories, reader="r", base_url=server.base_url, **settings)


@pytest.mark.parametrize(
    ("action", "needed", "expected"),
    [
        (
            'W12, so get({"id":"#w12","x":"W123 a-W12"})',
            ["w12"],
            '<blank 1>, so get({"id":"#<blank 1>","x":"W123 a-W12"})',
        ),
        (r'edit({"old":"a = f(b)\nreturn a"})', ["return a", "a f b"], 'edit({"old":"<blank 1>)\n<blank 2>"})'),
        ("take red apple and apple", ["apple", "red apple"], "take <blank 1> and <blank 2>"),
        ("wait", ["apple", "!"], "wait"),
    ],
)
def test_every_occurrence_of_a_need_is_masked(action, needed, expected):
    assert mask_needs(action, needed)[0] == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("1: Red Apple\n2: 12.50", True),
        ('<think>1: pear</think>- **2**: "12.50"\n<blank 1>: red apple.\n1: pear', True),
        ("1: 12.50\n2: red apple", False),
        ("1: red apple", False),
        ("1: red apple or pear\n2: 12.50", False),
    ],
)
def test_a_reply_must_restore_exactly_each_blank(server, reply, expected):
    server.reply = reply
    client = ModelClient("r", base_url=server.base_url)
    assert check_reader(client, "", "", "buy red apple for 12.50", ["red apple", "12 50"]) is expected


def test_a_paraphrasing_memory_is_scored_between_the_floor_and_the_ceiling(server, log_path, tmp_path):
    run = run_experiment(make_spec(server, log_path), tmp_path / "run")
    (block,) = compare(run).blocks
    scores = {
        row.memory: [row.metrics[name].mean for name in ("needed_recall", "reader_accuracy")] for row in block.rows
    }
    assert scores == {"paraphraser": [0, 1], "floor": [0, 0], "ceiling": [1, 1]}
    assert block.conclusions[1].startswith("Reader accuracy is 0%")
    assert run.spent.calls == len(server.requests) == 7  # The floor's three prompts are equal.
    assert run.spent.prompt_tokens == sum(len(get_prompt(request).split()) for request in server.requests)
    assert replay(run, execution=Execution(workers=1)).equals_live


def test_reader_accuracy_without_a_run(server, log_path):
    env = MemoryWrapper(gym.make("CTWM-Logs-v0", path=log_path), Paraphraser)
    assert (needed_recall(env), measure_reader_accuracy(env, ModelClient("r", base_url=server.base_url))) == (0, 1)


def test_a_reader_is_capped_and_resumes_without_repeating_a_request(server, log_path, tmp_path):
    spec, directory = make_spec(server, log_path), tmp_path / "run"
    assert sum(forecast.calls for forecast in dry_run(spec)) == 9
    with pytest.raises(RunStoppedError, match="cap"):
        run_experiment(spec, directory, Execution(cap=Cap(tokens=10)))
    assert not server.requests
    server.script(copy_order_id, copy_order_id, QUOTA)
    with pytest.raises(RunStoppedError):
        run_experiment(spec, directory, Execution(concurrency=1))
    assert not run_experiment(spec, directory).pending
    assert len(server.requests) == 7 + 1


def test_a_rejected_request_counts_as_wrong_and_is_reported(server, log_path):
    server.reply = lambda request: OVERFLOW if "It is late" in get_prompt(request) else copy_order_id(request)
    (block,) = compare(run_experiment(make_spec(server, log_path))).blocks
    ceiling = block.rows[-1].metrics
    assert (ceiling["needed_recall"].mean, ceiling["reader_accuracy"].mean) == (1, 0)
    assert block.conclusions[-1].startswith("ceiling: the server rejected 100.0%")


def test_a_reader_requires_needs(server):
    with pytest.raises(InputError, match="reader='r' requires an environment with needed recall"):
        run_experiment(Spec(reader="r", base_url=server.base_url))


def test_a_reader_takes_the_options_of_a_client(server, log_path, tmp_path):
    reader = f"org/r:1b,temperature=0.5,base_url={server.base_url.replace('//', '//user:a-password@')}"
    run_experiment(Spec(envs="logs", data=log_path, memories="none", reader=reader, episodes=1), tmp_path / "run")
    assert (server.requests[0]["model"], server.requests[0]["temperature"]) == ("org/r:1b", 0.5)
    assert "a-password" not in (tmp_path / "run" / "run.json").read_text()
    with pytest.raises(InputError, match="timeuot"):
        run_experiment(Spec(envs="logs", reader="r,timeuot=1", base_url=server.base_url))


def test_a_dry_run_samples_beyond_an_episode_without_needs(server, log_path, tmp_path):
    episodes = [[make_user("Hello."), make_reply("Bye.")], *json.loads(log_path.read_text())]
    assert [forecast.calls for forecast in dry_run(make_spec(server, write_log(tmp_path, episodes)))] == [3, 3, 3]
