"""What each step of a log needs, and what playback shows."""

import pytest
from gymnasium.utils.env_checker import check_env

from ctwm_gym.envs.logs import LogsEnv, Need, needed_recall, steps_with_needs
from ctwm_gym.errors import InputError
from tests.envs.logs.helpers import make_calls, make_reply, make_result, make_user, play_log, write_log

HISTORY = [
    {"role": "system", "content": "Prefer economy."},
    make_user("Book economy for Mia-Li with the card 7447, seat 123, at 10.50, to SEA.\nx = maxSize\n  return x"),
    make_reply("Is HAT12 fine?"),
    make_result('{"note": "HAT12 flies.\\nGate B44 is shut"}'),
    make_reply("Shall I?"),
    make_user("Yes, to SEA."),
]


def get_last_needs(directory, log):
    return play_log(write_log(directory, log))[0][-1][1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"who": ["mia-li", {"card": 7447}]}, ("mia-li", "7447")),
        ({"old": "x = maxSize\n  return x"}, ("x maxsize", "return x")),
        ({"new": "x = maxSize + 7447\n  return x  # book"}, ("maxsize", "7447")),
        ({"gate": "Gate B44"}, ("gate b44",)),
        ('{"price": 10.50}', ("10 50",)),
        ({"system": "economy", "action": "HAT12", "current": "SEA", "unseen": "W4471"}, ()),
        ({"function_word": "with", "short": "x", "number": 123}, ()),
    ],
)
def test_needs_of_a_call(tmp_path, arguments, expected):
    assert get_last_needs(tmp_path, [*HISTORY, make_calls(arguments)]) == expected


def test_a_need_names_its_source_step(tmp_path):
    env = LogsEnv(write_log(tmp_path, [*HISTORY, make_calls({"card": "7447", "gate": "B44"})]))
    assert [step.needs for step in steps_with_needs(env)] == [(Need("7447", 0), Need("b44", 1))]


def test_tool_definitions_count_as_system_prompt(tmp_path):
    log = {"messages": [*HISTORY, make_calls({"a": "7447", "b": "mia-li"})], "tools": [{"enum": ["7447"]}]}
    assert get_last_needs(tmp_path, log) == ("mia-li",)


def test_commands_use_terms_only_in_a_log_without_calls(tmp_path):
    command = make_reply(f"take knife {'a ' * 11}fork\nspoon")
    messages = [make_user("take knife fork spoon"), make_reply("wait"), make_user("Dark."), command]
    assert get_last_needs(tmp_path, messages) == ("knife",)
    assert get_last_needs(tmp_path, [messages, [make_calls({})]]) == ()


@pytest.mark.parametrize(
    "text", ["Thought: The card.\nAction: pay 7447", "<think>A card</think><action>pay 7447</action>"]
)
def test_a_labelled_action_is_the_command(tmp_path, text):
    assert get_last_needs(tmp_path, [*HISTORY, make_reply(text)]) == ("7447",)


def test_log_without_needs_is_reported(tmp_path):
    with pytest.raises(InputError, match="no needed recall"):
        needed_recall(LogsEnv(write_log(tmp_path, HISTORY)))


def get_parts(directory, *messages):
    env = LogsEnv(write_log(directory, [make_user("Go."), make_calls({"n": 0}, {"n": 1}), *messages]))
    assert env.reset()[1]["observation_parts"] == (("user", None, "Go."),)
    observation, *_, info = env.step("")
    assert info.keys() == {"state", "admissible_actions", "action_text", "observation_parts"}
    assert observation == "\n".join(text for *_, text in info["observation_parts"])
    return info["observation_parts"]


def test_results_are_ordered_as_their_calls(tmp_path):
    parts = get_parts(tmp_path, make_result("  one", "c1"), make_result("zero\n", "c0"), make_user("Stop."))
    assert parts == (("tool", 'get({"n":0})', "zero\n"), ("tool", 'get({"n":1})', "  one"), ("user", None, "Stop."))


@pytest.mark.parametrize("call_id", [None, "unknown"])
def test_an_ambiguous_result_has_no_call(tmp_path, call_id):
    assert get_parts(tmp_path, make_result("done", call_id)) == (("tool", None, "done"),)


def test_the_environment_follows_the_gymnasium_api():
    check_env(LogsEnv(), skip_render_check=True)


def test_the_default_budget_grows_with_the_episodes(tmp_path):
    assert LogsEnv().metadata["memory_budget"] == 128
    assert (
        LogsEnv(write_log(tmp_path, [make_user("word " * 16_000), make_reply("go")])).metadata["memory_budget"] == 2048
    )


@pytest.mark.parametrize(("name", "step_count"), [("airline", 356), ("retail", 114)])
def test_real_logs(real_data, name, step_count):
    assert len(list(steps_with_needs(LogsEnv(real_data / "logs" / f"{name}.jsonl.xz")))) == step_count
