import pickle

import gymnasium as gym
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

from ctwm_gym.errors import InputError
from tests.envs.longmemeval.sample import go_to_question, make_questions, write_questions

ID = "CTWM-LongMemEval-v0"


def run_to_end(env, **reset):
    steps = [env.reset(**reset)]
    ended = False
    while not ended:
        observation, _, ended, _, info = env.step("next")
        steps.append((observation, info))
    return steps


@pytest.mark.filterwarnings("error")
def test_check_env(path):
    check_env(gym.make(ID, path=path, render_mode="ansi").unwrapped)


def test_history_streams_in_time_order_and_then_the_question(env):
    *history, (asked, info), (_, last) = run_to_end(env, options={"question_id": "kites"})
    times = [info["percept"].time for _, info in history]
    assert times == sorted(times)
    assert times[-1] == "2023-05-30T21:00"  # Later than the question, and still evidence.
    assert history[1][0] == (
        "Conversation of 2023/04/05 (Wed) 15:00\nuser: I bought two kites at the harbour fair.\n"
        "assistant: Enjoy the wind!"
    )
    assert {(i["admissible_actions"], i["percept"].cue) for _, i in history} == {(("next",), None)}
    assert asked == "Today is 2023/05/30 (Tue) 18:00.\nQuestion: How many kites did I buy in total?"
    assert (info["admissible_actions"], info["percept"].cue) == ((), "How many kites did I buy in total?")
    assert last["percept"].cue is None


def test_labels_do_not_affect_observations(env, tmp_path_factory):
    relabelled = make_questions()
    for record in relabelled:
        record.update(question_type="other", answer="other", answer_session_ids=[], haystack_session_ids=[])
        for turn in (turn for session in record["haystack_sessions"] for turn in session):
            turn.pop("has_answer", None)
    other = gym.make(ID, path=write_questions(tmp_path_factory.mktemp("other"), relabelled))
    for options in env.unwrapped.episodes():
        steps = run_to_end(env, options=options)
        assert steps == run_to_end(other, options=options)
        assert "_abs" not in repr(steps)


@pytest.mark.parametrize(
    ("question_id", "reply", "reward"),
    [
        ("ferret", "Her name is JUNIPER.", 1),
        ("ferret", "Junipers", 0),
        ("ferret", "", 0),
        ("ferret", "I don't know.", 0),
        ("ferret", "Juniper " + "or another name " * 10, 0),
        ("kites", "Three kites", 1),
        ("kites", "3.5", 0),
        ("kites", "3,000", 0),
        ("repair", "A garden-gate!", 1),
        ("ferret_abs", "I don't know.", 1),
        ("ferret_abs", "Juniper", 0),
    ],
)
def test_reward_is_a_normalized_match(env, question_id, reply, reward):
    go_to_question(env, question_id)
    assert env.step(reply)[1:4] == (reward, True, False)


def test_answer_during_history_has_zero_reward(env):
    env.reset(options={"question_id": "ferret"})
    assert env.step("Juniper")[1:3] == (0, False)


def test_resets_sample_questions_without_replacement(env):
    def list_question_ids(seed):
        return [env.reset(seed=None if n else seed) and env.unwrapped.question.id for n in range(7)]

    assert list_question_ids(1) == list_question_ids(1) != list_question_ids(2)
    assert sorted(list_question_ids(1)) == sorted(record["question_id"] for record in make_questions())


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_env_preserves_text(env, path, mode):
    expected = [text for text, _ in run_to_end(env, options={"question_id": "kites"})]
    vector = gym.make_vec(ID, 2, vectorization_mode=mode, path=path)
    seen = [vector.reset(seed=0, options={"question_id": "kites"})[0]]
    seen += [vector.step(("next", "next"))[0] for _ in expected]
    vector.close()
    assert seen[:-1] == [(text, text) for text in expected]
    assert all(text.startswith("Conversation of") for text in seen[-1])


def test_render_spec_round_trip_and_pickle(path):
    env = gym.make(ID, path=str(path), render_mode="ansi")
    first = env.reset(seed=3)
    assert env.render() == first[0]
    assert gym.make(EnvSpec.from_json(env.spec.to_json())).reset(seed=3) == first
    assert pickle.loads(pickle.dumps(env)).step("next") == env.step("next")


def test_invalid_options(env):
    with pytest.raises(InputError, match="no question 'nope'"):
        env.reset(options={"question_id": "nope"})
    with pytest.raises(InputError, match="question_id"):
        env.reset(options={"question": "ferret"})


def test_abstention_question_is_in_the_split_of_its_original(env):
    get_split = env.unwrapped.get_episode_split
    assert [get_split(f"q{number}_abs") for number in range(20)] == [get_split(f"q{number}") for number in range(20)]
