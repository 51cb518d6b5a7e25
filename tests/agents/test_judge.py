import pytest

from ctwm_gym.agents import Judge, ModelClient
from ctwm_gym.decision import Role
from ctwm_gym.meter import EpisodeMeter
from tests.model_server import get_prompt, make_completion


@pytest.fixture
def grade_answer(server, tmp_path):
    judge = Judge(ModelClient("m", base_url=server.base_url, cache=tmp_path))
    return lambda **options: judge.grade("Which boat?", "Heron", "The Heron", **options)


@pytest.mark.parametrize("partial_text", [None, "No, wait. Let me compare"])
def test_reasoning_judge_gets_a_higher_token_limit(server, grade_answer, partial_text):
    server.reply = lambda request: (
        "Hm.</think>Yes" if request["max_tokens"] > 1000 else make_completion(partial_text, None, "length")
    )
    assert grade_answer() is True


def test_empty_verdict_is_retried_and_not_cached(server, grade_answer):
    server.script("", "", "no")
    assert [grade_answer(), grade_answer(), grade_answer()] == [None, False, False]
    assert len(server.requests) == 3


def test_custom_rule_is_sent_and_calls_have_the_judge_role(server, grade_answer):
    server.reply = "Verdict: yes"
    with EpisodeMeter() as meter:
        assert grade_answer(rule="Any bird passes.")
    assert "Any bird passes." in get_prompt(server.requests[0])
    assert [call.role for call in meter.pop_calls()] == [Role.JUDGE]


def test_equal_answers_get_one_verdict_in_all_episodes(server, grade_answer):
    server.script("yes", "no")
    assert grade_answer()
    with EpisodeMeter(key=(7,)):
        assert grade_answer() and grade_answer()
