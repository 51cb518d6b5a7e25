"""Native tool calls and "Action Input:", from the reply to the action, and through a run directory."""

import json

import gymnasium as gym
import pytest

from ctwm_gym.agents import ModelClient, ReActAgent, ReActPrompt, iter_steps, parse_tool_calls
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Cap, Execution, RunStoppedError, Spec, dry_run, replay, run_experiment
from tests.agents.corridor import Corridor
from tests.model_server import QUOTA, Response, make_error

TOOLS = [
    {"type": "function", "function": {"name": name, "description": "word " * 200, "parameters": {"properties": keys}}}
    for name, keys in {"walk": {"rooms": {"type": "integer"}}, "look": {}}.items()
]


class ToolCorridor(Corridor):
    metadata = Corridor.metadata | {"tools": TOOLS}

    def __init__(self, actions=()):
        super().__init__(actions=actions, limit=6)

    def step(self, action):
        return super().step("forward" if parse_tool_calls(action) == [("walk", {"rooms": 1})] else action)


gym.register("ToolCorridor-v0", entry_point=ToolCorridor)


def make_response(*calls, text=None, finish_reason="tool_calls"):
    tool_calls = [{"id": "c", "type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    choice = {"message": {"content": text, "tool_calls": tool_calls}, "finish_reason": finish_reason}
    return Response({"choices": [choice], "usage": {"prompt_tokens": 500, "completion_tokens": 5}})


WALK = make_response(("walk", '{"rooms": 1}'))


def get_decision(server, env, reply):
    server.reply = reply
    return next(iter_steps(env, ReActAgent("m", base_url=server.base_url), seed=0)).decision


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (WALK, 'walk({"rooms":1})'),
        (make_response(("walk", {"rooms": 2}), ("look", ""), text="Two."), 'walk({"rooms":2})\nlook({})'),
        (Response({"choices": [{"message": {"function_call": {"name": "look"}}}]}), "look({})"),
        ('Thought: Go.\nAction: walk\nAction Input: {\n"user": "a",\n"answer": 1}', 'walk({"user":"a","answer":1})'),
        ('**Action:** walk\n**Action Input:**\n```json\n{"rooms": 3}\n```\nObservation: ok', 'walk({"rooms":3})'),
        ("Action: walk\nAction Input: 3\nObservation: ok\nAction: look\nAction Input: none", 'walk({"rooms":3})'),
        ('{"action": "walk", "action_input": {"rooms": 3}}', 'walk({"rooms":3})'),
        ('<tool_call>{"name": "walk", "arguments": {"rooms": 3}}</tool_call>', 'walk({"rooms":3})'),
        ('Action: walk({"rooms": 3})', 'walk({"rooms":3})'),
        ("Action: look", "look({})"),
        ("There are two rooms.\n\nNext action: name one.", "There are two rooms.\n\nNext action: name one."),
        ("Thought: I must ask.\nFinal Answer: Which room?", "Which room?"),
    ],
)
def test_declared_tools_are_sent_and_calls_become_the_action(server, reply, expected):
    assert get_decision(server, ToolCorridor(), reply).action == expected
    (request,) = server.requests
    assert request["tools"] == TOOLS
    assert [message["role"] for message in request["messages"]] == ["system", "user"]


@pytest.mark.parametrize(
    "reply",
    [
        make_response(("fly", "{}")),
        make_response(("walk", '{"rooms": ')),
        make_response(("walk", "{}"), finish_reason="length"),
        'fly({"rooms": 1})',
        "<tool_call>walk(</tool_call>",
    ],
)
def test_an_invalid_call_is_retried_and_then_fails(server, reply):
    decision = get_decision(server, ToolCorridor(), reply)
    assert (decision.action, decision.failure) == ("", "unparsable reply")
    assert "Call one of the given tools" in server.requests[-1]["messages"][-1]["content"]


def test_a_cut_off_call_is_requested_with_a_higher_limit(server):
    server.script(make_response(("walk", '{"roo'), finish_reason="length"))
    assert get_decision(server, ToolCorridor(), WALK).action == 'walk({"rooms":1})'
    assert [request["max_tokens"] for request in server.requests] == [256, 2048]


@pytest.mark.parametrize(
    ("actions", "reply", "expected"),
    [
        (("wait", "forward"), make_response(("forward", "{}")), "forward"),
        (("wait", "forward"), make_response(("act", '{"action": "forward"}')), "forward"),
        (("go to desk 1", "go to desk 2"), make_response(("go_to", '{"target": "desk 2"}')), "go to desk 2"),
        (("wait", "forward"), make_response(("think", '{"about": "it"}'), text="Action: wait"), "wait"),
        (("wait", "forward"), make_response(("wait", "{}"), ("forward", "{}")), ""),
        (("take", "take apple"), "Action: take\nAction Input: apple\nPrediction: s1", "take apple"),
        (("wait", "forward"), "Action: wait\nAction Input: None", "wait"),
        (("wait", "forward"), "Action: wait\nObservation: ok\nAction: go\nAction Input: forward", "wait"),
        ((), "Action: take\nAction Input: red apple\nConfidence: 1", "take red apple"),
        ((), make_response(("search", '{"q": "a b"}'), text="Let me look."), 'search({"q":"a b"})'),
    ],
)
def test_calls_are_read_when_no_tools_were_sent(server, actions, reply, expected):
    assert get_decision(server, Corridor(actions=actions), reply).action == expected
    assert "tools" not in server.requests[0]


@pytest.mark.parametrize(
    "reply", [make_response(("final_answer", '{"answer": "Paris"}')), "Action: Finish\nAction Input: Paris"]
)
def test_a_question_gets_no_tools_and_accepts_a_call_as_its_answer(server, reply):
    env = ToolCorridor()
    env.metadata = env.metadata | {"asks_questions": True}
    assert get_decision(server, env, reply).action == "Paris"
    assert "tools" not in server.requests[0]


def test_tools_in_another_schema_are_rejected():
    env = Corridor()
    env.metadata = {"tools": [{"name": "walk", "input_schema": {}}]}
    with pytest.raises(InputError, match=r'metadata\["tools"\] must be .*input_schema'):
        ReActPrompt(env)


def test_the_cache_keeps_calls_and_distinguishes_tools(server, tmp_path):
    server.reply = WALK
    client = ModelClient("m", base_url=server.base_url, cache=tmp_path)
    messages = [{"role": "user", "content": "Go."}]
    replies = [client.complete(messages, tools=tools) for tools in (TOOLS, TOOLS, TOOLS[:1], ())]
    assert [reply.calls[0].from_cache for reply in replies] == [False, True, False, False]
    assert {reply.tool_calls for reply in replies} == {(("walk", '{"rooms": 1}'),)}


def test_a_key_in_the_arguments_is_redacted(server):
    server.reply = make_response(("walk", json.dumps({"key": "a-long-test-key-0123456789"})))
    client = ModelClient("m", base_url=server.base_url, api_key="a-long-test-key-0123456789")
    assert "0123456789" not in client.complete([{"role": "user", "content": "Go."}]).calls[0].output


def test_tools_survive_the_omission_of_the_system_role(server):
    server.script(make_error(400, "The system role is not supported."))
    assert get_decision(server, ToolCorridor(), WALK).action == 'walk({"rooms":1})'
    assert [message["role"] for message in server.requests[1]["messages"]] == ["user"]
    assert server.requests[1]["tools"] == TOOLS


def test_calls_survive_a_resume_and_a_replay(server, tmp_path):
    server.reply = WALK
    server.script(WALK, WALK, QUOTA)
    spec = Spec(envs="ToolCorridor-v0", memories="sliding-window", seeds=1, model="m", base_url=server.base_url)
    execution = Execution(workers=1, cache=False)
    with pytest.raises(RunStoppedError):
        run_experiment(spec, tmp_path, execution)
    run = run_experiment(spec, tmp_path, execution)
    assert (len(server.requests), run.episodes[0].metrics["reward"]) == (5, 4)
    calls = [call for step in run.steps(run.episodes[0]) if step.decision for call in step.decision.calls]
    assert [call.tool_calls for call in calls] == [(("walk", '{"rooms": 1}'),)] * 4
    assert json.loads(calls[-1].messages[0]["content"]) == TOOLS
    assert run.to_pandas("calls").reply.tolist() == ['walk({"rooms": 1})'] * 4
    assert replay(run, "none", execution=execution).equals_live


def test_tool_schemas_count_against_the_cap_and_in_a_dry_run(server):
    spec = Spec(envs="ToolCorridor-v0", memories="none", seeds=1, model="m", base_url=server.base_url)
    with pytest.raises(RunStoppedError, match="cap"):
        run_experiment(spec, None, Execution(cap=Cap(tokens=800)))  # Without tools, the first call needs about 500.
    assert not server.requests
    (forecast,) = dry_run(spec)
    assert forecast.prompt_tokens_estimated > 400 * forecast.calls
