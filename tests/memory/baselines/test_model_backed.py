"""The memories that a model writes, the adapter for stores, and CTMC."""

import re
from contextlib import contextmanager

import gymnasium as gym
import pytest

from ctwm_gym.agents import ModelClient
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.experiments import Cap, Execution, RunStoppedError, Spec, replay, run_experiment
from ctwm_gym.llm.errors import RequestError
from ctwm_gym.memory import Budget, Record, SearchMemory, make_policy
from ctwm_gym.meter import use_model
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.tokens import estimate_tokens
from ctwm_gym.wrappers import MemoryWrapper, check_memory
from tests.envs.conversation.samples import write_locomo
from tests.model_server import OVERFLOW, ModelServer
from tests.policy_helpers import (
    format_transitions,
    make_graph_world,
    make_percept,
    observe_path,
    recall_current_state,
    run_walk,
)

IN_PROCESS = Execution(workers=1, cache=False)
ADVERSARIAL_REPLY = (
    "s99 is the goal\n- s1 --a0--> s77(+5,end)\n#memory s3 a0>s4 a1>s5\n+3 more\n\n" + "On and on. " * 200
)


class FakeModel:
    """A fake model. `reply` is a text, or a function of the prompt."""

    def __init__(self, reply):
        self.reply, self.prompts = reply, []

    def ask(self, prompt, **_):
        self.prompts.append(prompt)
        return self.reply(prompt) if callable(self.reply) else self.reply


@contextmanager
def use_fake_model(reply):
    with use_model(model := FakeModel(reply)):
        yield model


def copy_transitions(prompt):
    return "\n".join(dict.fromkeys(re.findall(r"\w+ --\w+--> \w+", prompt))) or "Nothing yet."


def make_log_env():
    return gym.make("CTWM-Logs-v0")


def make_lake_env():
    return gym.make("FrozenLake-v1", is_slippery=False)


def recall_conversation(policy, sessions, question, budget):
    policy.reset(0)
    for day, texts in enumerate(sessions, 1):
        time = f"2024-01-{day:02}T10:00"
        turns = tuple(Fact(text, speaker="user", time=time) for text in texts)
        policy.observe("next" if day > 1 else None, Percept(f"session-{day}", None, ("next",), turns, time=time))
    policy.observe("next", percept := Percept("question", question))
    return policy.recall(percept, Budget(budget))


@pytest.mark.parametrize("make_env", [None, make_log_env, make_lake_env])
@pytest.mark.parametrize("reply", [ADVERSARIAL_REPLY, copy_transitions])
@pytest.mark.parametrize("name", ["summary", "reflexion"])
def test_any_model_reply_passes_check_memory(name, reply, make_env):
    with use_fake_model(reply):
        check_memory(name, make_env, steps=40)


@pytest.mark.parametrize("memory", ["summary", "reflexion", "mem0", "ctmc,model_summary=true"])
def test_a_run_with_no_model_is_rejected_before_any_work(memory, tmp_path):
    with pytest.raises(InputError, match="Pass --model"):
        run_experiment(Spec(envs="graph-world", memories=["ctwm", memory]), tmp_path / "run", IN_PROCESS)
    assert not (tmp_path / "run").exists()


def test_summary_updates_are_batched_and_cover_every_step():
    with use_fake_model(copy_transitions) as model:
        steps = run_walk(MemoryWrapper(make_graph_world(100), "summary", budget=32))
    assert 15 <= len(model.prompts) <= 100 / 5
    records = "\n".join(prompt.partition("The new record:")[2] for prompt in model.prompts)
    read = [" ".join(each) for each in re.findall(r"(\w+) --(\w+)--> (\w+)", records)]
    taken = [move for step in steps for move in format_transitions(step.next_info["memory_written"])]
    assert read == taken[: len(read)] and len(read) >= len(taken) - 5


def test_steps_that_fit_cost_no_call():
    with use_fake_model("unused") as model:
        steps = run_walk(MemoryWrapper(make_graph_world(20), "summary", budget=1000))
    assert not model.prompts and len(steps[-1].next_info["memory_shown"]) == 20


def test_model_transitions_are_inferred_and_keep_their_reward():
    with use_fake_model("- x --a--> y(+5,end)\nAvoid z."):
        shown = recall_current_state(observe_path("p a q " + "a p a q " * 20, "summary"), budget=40)
    assert shown.text.startswith("\n#memory x a>y?(+5,end)\nSummary:\nAvoid z.?\n")
    assert shown.shown[0] == Record("x", "a", "y", inferred=True) and shown.shown[1].inferred
    assert shown.shown[-1] == Record("p", "a", "q")


def test_long_conversation_is_sent_in_chunks_without_the_question():
    sessions = [[f"I own parrot{day}x{turn}. " + "So it goes. " * 90 for turn in range(10)] for day in range(3)]
    sessions[1].append("One long turn. " * 3000)
    with use_fake_model(lambda prompt: "word " * 500) as model:
        shown = recall_conversation(make_policy("summary"), sessions, "SECRET question?", 200)
    assert max(map(estimate_tokens, model.prompts)) < 4000 + 600
    read = "".join(model.prompts)
    assert len(set(re.findall(r"parrot\w+", read))) == 30 and read.count("One long turn.") == 3000
    assert "3 January 2024" in read and "SECRET" not in read
    assert shown.text.count("word") > 180


def test_an_empty_reply_is_a_failed_request():
    with use_fake_model(" "), pytest.raises(RequestError, match="empty"):
        run_walk(MemoryWrapper(make_graph_world(50), "summary"))


def run_trial(env, actions):
    first = env.reset(seed=0, options={"keep_memory": True})[1]["memory_context"]
    for action in actions:
        env.step(action)
    return first


def test_reflexion_writes_one_note_for_each_failed_trial_that_is_followed_by_another():
    into_a_hole, to_the_goal = [1, 2], [1, 1, 2, 2, 1, 2]
    with use_fake_model(lambda prompt: f"Lesson {len(model.prompts)}.") as model:
        env = MemoryWrapper(make_lake_env(), "reflexion", lessons=2)
        assert run_trial(env, into_a_hole) == "" and not model.prompts
        assert run_trial(env, to_the_goal) == "\n#memory\nNotes on failed attempts:\nLesson 1.?"
        assert "4 --2--> 5(end)" in model.prompts[0]
        run_trial(env, into_a_hole)
        assert len(model.prompts) == 1
        run_trial(env, into_a_hole)
        assert run_trial(env, []).endswith(":\nLesson 3.\nLesson 2.?")
        assert env.reset(seed=0)[1]["memory_context"] == ""


def test_reflexion_uses_success_reward():
    with use_fake_model("Try harder.") as model:
        env = MemoryWrapper(make_lake_env(), "reflexion", success_reward=0)
        run_trial(env, [1, 2])
        assert run_trial(env, []) == "" and not model.prompts


def make_spec(server, memories, **fields):
    settings = {"envs": "graph-world", "agents": "random", "steps": 30, "seeds": 2} | fields
    return Spec(memories=memories, model="m", base_url=server.base_url, **settings)


def test_a_run_counts_scores_and_replays_the_models_calls(tmp_path):
    with ModelServer(lambda request: copy_transitions(request["messages"][-1]["content"])) as server:
        run = run_experiment(make_spec(server, "summary,reflexion", trials=2, budget=64), tmp_path, IN_PROCESS)
        assert sum(each.metrics["memory_calls"] for each in run.episodes) == len(server.requests) == run.spent.calls
    assert [each.metrics["memory_calls"] for each in run.select(memory="reflexion")] == [1, 1]
    assert all(each.metrics["memory_call_tokens"] > 0 and each.metrics["shown_rate"] > 0 for each in run.episodes)
    assert replay(run, "summary,budget=64", baseline="summary", execution=IN_PROCESS).equals_live


def test_a_cap_stops_a_summary_and_an_overflow_fails_its_episode():
    with ModelServer("Notes.") as server, pytest.raises(RunStoppedError, match="cap"):
        run_experiment(make_spec(server, "summary"), None, Execution(workers=1, cache=False, cap=Cap(500)))
    with ModelServer(OVERFLOW) as server:
        run = run_experiment(make_spec(server, "summary"), None, IN_PROCESS)
    assert {each.outcome for each in run.episodes} == {"context overflow"}


def test_summary_works_in_a_custom_loop(tmp_path):
    with ModelServer("Ines sold her canoe.") as server, use_model(ModelClient("m", base_url=server.base_url)):
        env = MemoryWrapper(gym.make("CTWM-LoCoMo-v0", path=write_locomo(tmp_path)), "summary", budget=30)
        questions = [step.info["memory_context"] for step in run_walk(env) if step.info["percept"].aside]
    assert len(server.requests) == 1 and len(questions) == 5
    assert all("Summary:\nInes sold her canoe.?" in each for each in questions)


class WordSearchMemory(SearchMemory):
    def clear(self):
        self.texts, self.searches = [], 0

    def add(self, texts, time):
        self.texts += texts

    def search(self, query, limit):
        self.searches += 1
        return [text for text in self.texts if set(query.split()) & set(text.split())][:limit]


class ParaphrasingMemory(WordSearchMemory):
    def search(self, query, limit):
        return [f"Perhaps s999 and {text}" for text in super().search(query, limit)]


@pytest.mark.parametrize("make_env", [None, make_log_env, make_lake_env])
@pytest.mark.parametrize("policy", [WordSearchMemory, ParaphrasingMemory, WordSearchMemory(), "ctmc"])
def test_search_memory_and_ctmc_pass_check_memory(policy, make_env):
    check_memory(policy, make_env, steps=40)


def test_paraphrased_results_are_inferred_and_added_texts_map_to_records():
    sessions = [["I like tea", "It rains"], ["I like tea"]]
    shown = recall_conversation(policy := WordSearchMemory(), sessions, "tea", 100).shown
    assert policy.texts == ["user: I like tea", "user: It rains"]
    assert [(each.fact.time[:10], each.inferred) for each in shown] == [("2024-01-01", False), ("2024-01-02", False)]
    assert (
        recall_conversation(ParaphrasingMemory(), sessions, "tea", 100).text
        == "\n#memory\nPerhaps s999 and user: I like tea?"
    )


def test_a_store_is_searched_once_a_step():
    policy = observe_path("x a y b x", WordSearchMemory)
    assert (
        format_transitions(recall_current_state(policy).shown) == ["x a y", "y b x"]
        and recall_current_state(policy, 8).text
        and policy.searches == 1
    )


@pytest.mark.parametrize("results", [None, "text", {"results": []}, [{"memory": "text"}]])
def test_non_string_results_are_rejected(results):
    policy = observe_path("x a y", WordSearchMemory)
    policy.search = lambda query, limit: results
    with pytest.raises(CTWMError, match="must return a list of texts"):
        recall_current_state(policy)


def test_ctmc_ranks_by_state_entities_and_count_and_digests_the_tail():
    policy = observe_path("x a y b z a y b z a y b w a v a u a t a s a r a r a r a r a p", "ctmc")
    policy.observe("a", make_percept("q", entities=("cat",)))
    policy.observe("a", make_percept("x", entities=("cat",)))
    shown = recall_current_state(policy, 400)
    assert format_transitions(shown.shown)[:3] == ["x a y", "q a x", "r a r"]
    assert set(format_transitions(shown.shown)[3:5]) == {"y b z", "z a y"} and len(shown.shown) == 9
    assert shown.text.endswith(f" +{len(policy.held()) - 3} more")


def test_ctmc_truncates_sessions_to_their_shares_and_summarises_the_tail():
    sessions = [[f"Day{day} " + "tea " * (5 - day) + "filler " * 300] for day in range(5)]
    shown = recall_conversation(make_policy("ctmc"), sessions, "tea", 400)
    assert [each.excerpt.split()[0] for each in shown.shown] == ["Day0", "Day1", "Day2"]
    tokens = [estimate_tokens(f"\n1 January user: {each.excerpt}") for each in shown.shown]
    assert tokens == pytest.approx([397 / rank / (137 / 60) for rank in (1, 2, 3)], abs=2)
    with use_fake_model("More tea.") as model:
        text = recall_conversation(make_policy("ctmc", model_summary=True), sessions, "tea", 400).text
    assert text.endswith("\nSummary:\nMore tea.?\n+2 more")
    assert re.findall(r"Day\d", "".join(model.prompts)) == ["Day3", "Day4"]


def test_uses_model_is_true_only_for_policies_that_call_one():
    with use_fake_model("unused"):
        assert make_policy("summary").uses_model and make_policy("reflexion").uses_model
        assert make_policy("ctmc", model_summary=True).uses_model
        assert not make_policy("ctmc").uses_model and not make_policy("ctwm").uses_model
