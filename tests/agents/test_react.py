import itertools

import gymnasium as gym
import pytest

from ctwm_gym.agents import (
    ModelClient,
    Outcome,
    QuotaError,
    ReActAgent,
    ReActPrompt,
    ServerError,
    iter_steps,
    run_episode,
)
from ctwm_gym.errors import InputError
from ctwm_gym.memory import LEGEND
from ctwm_gym.percept import Percept
from ctwm_gym.tokens import estimate_tokens
from ctwm_gym.wrappers import CTWMMemory, DiscreteActions, GraphMemory, TailErrorMonitor, TokenMonitor
from tests.agents.corridor import Corridor
from tests.model_server import CONTENT_FILTER, OVERFLOW, QUOTA, get_prompt, get_refusing_url, make_completion


@pytest.fixture
def agent(server):
    return ReActAgent("m", base_url=server.base_url)


def get_first_decision(env, agent):
    return next(iter_steps(env, agent, seed=0)).decision


def test_decision_has_all_five_fields_and_its_call(server, agent):
    server.reply = "Thought: Go on.\nAction: Forward\nPrediction: s1\nConfidence: 0.8\nEvidence: 2"
    decision = get_first_decision(Corridor(), agent)
    assert (decision.thought, decision.action, decision.prediction) == ("Go on.", "forward", "s1")
    assert (decision.confidence, decision.evidence_rank, decision.failure) == (0.8, 2, None)
    assert [(list(call.messages), call.reply) for call in decision.calls] == [
        (server.requests[0]["messages"], server.reply)
    ]


def test_the_agent_keeps_no_history(server, agent):
    run_episode(Corridor(), agent)
    prompts = [get_prompt(request).replace(f"s{index}", "") for index, request in enumerate(server.requests)]
    assert prompts == prompts[:1] * 4
    assert "Walk to the last room." in prompts[0]


@pytest.mark.parametrize("shots", range(4))
def test_shots_show_the_envs_examples(shots):
    env = gym.Wrapper(Corridor())
    reset_result = env.reset()
    text = get_prompt({"messages": ReActPrompt(env, shots).messages(*reset_result)})
    assert [f"Room x{n}." in text and f"Plan {n}." in text for n in range(3)] == [n < shots for n in range(3)]


@pytest.mark.parametrize("observation", ["Room.", "Room.\n{0}", "Hello. {0}\n{0}\n#memory s1", "{0}\n{0}"])
def test_the_task_is_in_the_prompt_once(observation):
    task = "Your task is to: find (a) mug."
    env = Corridor(pinned=task)
    info = env.reset()[1]
    assert get_prompt({"messages": ReActPrompt(env).messages(observation.format(task), info)}).count(task) == 1


def test_the_prompt_builder_counts_what_is_sent(server, agent):
    env = Corridor()
    step = next(iter_steps(env, agent))
    sent = [message["content"] for message in server.requests[0]["messages"]]
    prompt = ReActPrompt(env)
    assert prompt.count_tokens(step.observation, step.info, len) == len("".join(sent))
    assert prompt.count_tokens(step.observation, step.info) == sum(map(estimate_tokens, sent)) < 110


def test_no_call_is_made_when_nothing_is_to_be_decided(server, agent):
    env = Corridor(actions=("forward",), cue=None)
    assert (run_episode(env, agent).episode_return, server.requests) == (4, [])
    assert ReActPrompt(env).count_tokens(*env.reset()) is None


def make_question_env():
    env = Corridor(actions=())
    env.metadata = env.metadata | {"asks_questions": True}
    return env


def test_an_answer_may_span_lines(server, agent):
    server.reply = "Thought: Two books.\nAnswer: Dune\nEmma"
    assert get_first_decision(make_question_env(), agent).action == "Dune\nEmma"
    assert "Prediction" not in get_prompt(server.requests[0])


def test_an_aside_is_a_question_in_any_environment():
    prompt = ReActPrompt(Corridor(actions=()))
    assert [prompt.is_question(Percept("q", "Who?", aside=aside).info()) for aside in (True, False)] == [True, False]


def test_truncated_answer_is_retried_with_a_higher_token_limit(server, agent):
    server.script(make_completion("Answer: Dune and", finish_reason="length"), "Answer: Dune and Emma")
    assert get_first_decision(make_question_env(), agent).action == "Dune and Emma"


def test_actions_in_free_text_get_the_acting_prompt_and_the_legend(server, agent):
    server.reply = "Thought: On.\nAction: `forward`\nPrediction: s1\nConfidence: 1\nEvidence: 0"
    decision = get_first_decision(CTWMMemory(Corridor(actions=())), agent)
    assert (decision.action, decision.prediction) == ("forward", "s1")
    prompt = get_prompt(server.requests[0])
    assert LEGEND in prompt
    assert "Answer:" not in prompt and "listed" not in prompt and "Actions:" not in prompt


@pytest.mark.parametrize("listed", [(), (6, 7), ("up", "down")])
def test_discrete_actions_are_selected_by_name(server, agent, listed):
    server.reply = "Action: Down"
    env = Corridor(actions=listed)
    env.action_space = gym.spaces.Discrete(3, start=5)
    env.metadata = {"action_names": ["stay", "up", "down"]}
    assert get_first_decision(env, agent).action == 7
    assert ("Actions: up, down" if listed else "Actions: stay, up, down") in get_prompt(server.requests[0])
    env.metadata = {"action_names": ["stay", "up"]}
    with pytest.raises(InputError, match="3 distinct names"):
        get_first_decision(env, agent)


def test_invalid_reply_is_retried_with_a_correction(server, agent):
    server.script("Action: fly", "Action: wait")
    decision = get_first_decision(Corridor(), agent)
    assert (decision.action, decision.failure, len(decision.calls)) == ("wait", None, 2)
    assert '"fly" is not listed' in get_prompt(server.requests[1])


@pytest.mark.parametrize(
    ("reply", "failure", "calls"),
    [
        ("Nice weather.", "unparsable reply", 6),
        (make_completion(None), "unparsable reply", 6),
        ("Action: fly", "inadmissible action", 6),
        (CONTENT_FILTER, "content filter", 3),
    ],
)
def test_a_failure_is_counted_and_never_becomes_an_action(server, agent, reply, failure, calls):
    server.reply = reply
    env = TokenMonitor(Corridor(limit=3))
    result = run_episode(env, agent, seed=0)
    assert result.failures == env.failures == {failure: 3}
    assert (env.unwrapped.taken, env.usage.calls, result.outcome) == ([""] * 3, calls, Outcome.TRUNCATED)


def test_truncated_reasoning_is_retried_with_a_higher_token_limit(server, agent):
    server.script(make_completion("<think>Action: wait, or", finish_reason="length"))
    assert get_first_decision(Corridor(), agent).action == "forward"
    assert [request["max_tokens"] for request in server.requests] == [256, 256 + 8192]


def test_third_party_env_gets_integer_actions_and_ends_without_a_valid_one(server, agent):
    server.script("Action: 2", "Action: 1", "Action: 4", "Action: left")
    env = gym.make("FrozenLake-v1", is_slippery=False)
    result = run_episode(env, agent, seed=0)
    assert (result.steps, result.outcome, env.unwrapped.s) == (2, Outcome.TERMINATED, 5)
    result = run_episode(env, agent, seed=0)
    assert (result.steps, result.outcome, result.outcome.finished) == (0, Outcome.NO_ACTION, False)
    assert result.failures == {"inadmissible action": 1}


def test_third_party_env_prompt_has_hints_and_the_state_id(server, agent):
    lake = gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=2)
    env = GraphMemory(lake, text_fn=lambda cell: f"On cell {cell} of the lake.", state_fn=lambda cell: f"c{cell}")
    assert run_episode(env, agent, seed=0).steps == 2
    prompt = get_prompt(server.requests[1])
    assert "c0 --0--> c0" in prompt
    assert "\nState: c0\nActions: 0, 1, 2, 3\n" in prompt


def test_graph_world_prompt_has_no_duplicate_lines_and_the_prediction_is_scored(server, agent):
    def make_world():
        return gym.make("CTWM-GraphWorld-v0", max_episode_steps=12)

    states = [step.next_info["state"] for step in iter_steps(make_world(), agent, seed=0)]
    assert LEGEND not in get_prompt(server.requests[-1])
    server.script(*(f"Action: A0\nPrediction: {state.upper()}" for state in states))
    env = TailErrorMonitor(CTWMMemory(make_world()), reader="agent")
    run_episode(env, agent, seed=0)
    assert env.tail_error == 0
    for prompt in map(get_prompt, server.requests[12:]):
        assert (prompt.count("State: "), prompt.count("Actions: "), prompt.count(LEGEND)) == (1, 1, 1)


def test_an_example_predicts_what_its_own_memory_shows():
    env = Corridor()
    env.examples = lambda: [("x\n#memory x wait>x forward>y", "On.", "forward")]
    assert "Prediction: y\nConfidence: 0.5\nEvidence: 2" in ReActPrompt(env, 1).messages(*env.reset())[2]["content"]


def test_numeric_actions_are_indexes_under_discrete_actions_and_values_otherwise(server, agent):
    server.reply = "Action: 2"
    env = DiscreteActions(Corridor(actions=("2", "0")), n=3)
    assert (get_first_decision(env, agent).action, env.unwrapped.taken) == (0, ["2"])
    third_party_env = Corridor(actions=(2, 0))
    third_party_env.action_space = gym.spaces.Discrete(3)
    assert get_first_decision(third_party_env, agent).action == 2


def test_an_overflow_is_an_outcome_and_its_call_is_recorded(server, agent):
    server.script("Action: forward", OVERFLOW)
    env = TokenMonitor(Corridor())
    result = run_episode(env, agent)
    assert (result.outcome, result.steps, result.episode_return) == (Outcome.CONTEXT_OVERFLOW, 1, 1)
    assert (env.usage.calls, env.usage.failed_calls, env.unwrapped.taken) == (2, 1, ["forward"])


def test_calls_reach_the_monitors_when_the_step_raises(server, agent):
    server.script("three paid words", QUOTA)
    env = TokenMonitor(Corridor())
    with pytest.raises(QuotaError):
        run_episode(env, agent)
    assert (env.usage.calls, env.usage.failed_calls, env.usage.completion_tokens) == (2, 1, 3)
    assert env.unwrapped.taken == []


def test_unreachable_server_causes_no_step():
    env = Corridor()
    with pytest.raises(ServerError):
        run_episode(env, ReActAgent("m", base_url=get_refusing_url()))
    assert env.taken == []


@pytest.fixture
def collect_thoughts(server, tmp_path):
    """A function that runs a cached agent in one room, so that its requests differ only in their cache keys."""
    numbers = itertools.count()
    server.reply = lambda request: f"Thought: {next(numbers)}\nAction: wait"

    def run_cached_agent(**episode):
        agent = ReActAgent("m", base_url=server.base_url, cache=tmp_path)
        run_cached_agent.decisions = [step.decision for step in iter_steps(Corridor(limit=4), agent, **episode)]
        return [int(decision.thought) for decision in run_cached_agent.decisions]

    return run_cached_agent


def test_each_seed_episode_and_step_has_its_own_cached_reply(collect_thoughts):
    assert collect_thoughts(seed=0) == collect_thoughts(seed=0) == [0, 1, 2, 3]
    assert collect_thoughts(seed=1) == [4, 5, 6, 7]
    assert collect_thoughts(seed=0, options={"world": "other"}) == [8, 9, 10, 11]
    assert collect_thoughts() + collect_thoughts() == list(range(12, 20))


def test_a_resumed_agent_finds_the_replies_of_its_later_steps(server, collect_thoughts):
    collect_thoughts(seed=0)
    assert collect_thoughts(seed=0, recorded=collect_thoughts.decisions[:2]) == [0, 1, 2, 3]
    assert [decision.calls[0].from_cache for decision in collect_thoughts.decisions] == [False, False, True, True]
    assert len(server.requests) == 4


def test_invalid_arguments_are_named(agent):
    with pytest.raises(InputError, match="0 to 3, got 4"):
        ReActAgent("m", base_url=get_refusing_url(), shots=4)
    with pytest.raises(InputError, match="max_tokens"):
        ReActAgent("m", base_url=get_refusing_url(), max_tokens=0)
    with pytest.raises(InputError, match="pass cache to the ModelClient"):
        ReActAgent(ModelClient("m", base_url=get_refusing_url()), cache="replies")
    with pytest.raises(InputError, match="Text or Discrete"):
        run_episode(gym.make("Pendulum-v1"), agent)
    with pytest.raises(InputError, match="has 0"):
        ReActPrompt(gym.make("FrozenLake-v1"), shots=1)


def test_repeating_thought_is_retried_at_the_same_token_limit(server, agent):
    server.script(make_completion("Thought: e1 is heavy, e1 is heavy, e1", finish_reason="length"))
    assert get_first_decision(Corridor(), agent).action == "forward"
    assert [request["max_tokens"] for request in server.requests] == [256, 256]
    assert 'Start with "Action:"' in get_prompt(server.requests[1])


@pytest.mark.parametrize("digest", [False, True])
def test_a_state_whose_id_is_a_digest_is_neither_shown_nor_predicted(digest):
    info = Percept("room-4f2a", "A room.", ("wait",), digest=digest).info()
    text = get_prompt({"messages": ReActPrompt(Corridor()).messages("A room.", info)})
    assert ("room-4f2a" in text, "Prediction" in text) == (not digest, not digest)
