import json
import lzma

import gymnasium as gym
import pytest
from gymnasium.utils.env_checker import check_env

from ctwm_gym.agents.episode import iter_steps
from ctwm_gym.decision import Decision
from ctwm_gym.envs.conversation import Listener
from ctwm_gym.errors import InputError
from ctwm_gym.wrappers import MemoryWrapper
from tests.envs.conversation.samples import make_locomo_conversation, write_locomo

ID = "ctwm_gym:CTWM-LoCoMo-v0"
FIRST = {"conversation": "conv-1"}


class FixedAnswerAgent(Listener):
    def __init__(self, *answers):
        self.answers = iter(answers)

    def act(self, observation, info):
        return Decision("next" if info["admissible_actions"] else next(self.answers))


@pytest.fixture
def env(tmp_path):
    return gym.make(ID, path=write_locomo(tmp_path))


def run_steps(env, agent=None):
    return list(iter_steps(env, agent or Listener(), seed=0, options=FIRST))


@pytest.mark.filterwarnings("error")
def test_check_env(tmp_path):
    check_env(gym.make(ID, path=write_locomo(tmp_path), render_mode="ansi").unwrapped)


def test_history_precedes_all_questions(env):
    steps = run_steps(env)
    assert [step.observation for step in steps[1:3]] == [
        "Conversation of 2023/06/02 (Fri) 00:05\nTomas: I took up the banjo.\n"
        "Ines: Look who moved in! [shares a photo of a tortoise]",
        "Question: Has Tomas played a banjo or an oboe?",
    ]
    assert steps[0].info["percept"].time == "2023-05-08T13:56"
    assert [step.info["percept"].aside for step in steps] == [False] * 2 + [True] * 5
    assert not any(label in repr(steps) for label in ("SEARCH", "SUMMARY", "adversarial", "D2:", "Likely"))


def test_malformed_evidence_ids_are_parsed(env):
    env.reset(options=FIRST)
    assert [len(question.evidence) for question in env.unwrapped.questions] == [2, 1, 0, 1, 1]


@pytest.mark.parametrize("memory", ["ctwm", "topk", "graph", "flat", "sliding-window", "full-history"])
def test_no_question_or_answer_reaches_a_later_prompt(env, memory):
    steps = run_steps(MemoryWrapper(env, memory, budget=500), FixedAnswerAgent(*["ZEBRA tortoise canoe"] * 5))
    assert any("canoe" in step.info["memory_context"] for step in steps)
    for step in steps:
        assert "ZEBRA" not in step.observation
        assert "Question" not in step.info["memory_context"]
        assert "banjo or an oboe" not in step.info["memory_context"]


@pytest.mark.parametrize("memory", ["ctwm", "topk", "bm25", "graph", "sliding-window", "full-history"])
def test_the_last_session_can_be_recalled(env, memory):
    assert "tortoise" in run_steps(MemoryWrapper(env, memory))[5].info["memory_context"]


@pytest.mark.parametrize(
    ("index", "answer", "f1"),
    [
        (0, "The banjos, and an oboe", 1),
        (0, "oboe", 1 / 2),
        (0, "oboe and banjo", 2 / 3),
        (1, "In 2022.", 2 / 3),
        (2, "likely yes", 1),
        (3, "Tortoises!", 1),
        (3, "the", 0),
        (3, "", 0),
        (4, "It is NOT mentioned.", 1),
        (4, "I do not know", 0),
        (4, "2022", 0),
    ],
)
def test_the_reward_is_the_official_f1(env, index, answer, f1):
    assert run_steps(env, FixedAnswerAgent(*[answer] * 5))[2 + index].reward == pytest.approx(f1)


def test_each_question_is_scored_in_its_category(env):
    suite, bare = env.unwrapped.suite, env.unwrapped
    steps = run_steps(
        MemoryWrapper(env, "full-history"), FixedAnswerAgent("oboe", "2022", "no", "a cat", "not mentioned")
    )
    shown = {"evidence_recall": 1, "evidence_share": 1}
    assert [(suite.group_step(bare, step), suite.score_step(bare, step)) for step in steps[1:]] == [
        (None, {}),
        ("multi-hop", {"f1": 0.5, "f1_answerable": 0.5, **shown}),
        ("temporal", {"f1": 1, "f1_answerable": 1, **shown}),
        ("open-domain", {"f1": 0, "f1_answerable": 0}),
        ("single-hop", {"f1": 0, "f1_answerable": 0, **shown}),
        ("adversarial", {"f1": 1}),
    ]


def test_f1_is_absent_without_answers(env):
    step = run_steps(MemoryWrapper(env, "none"))[2]
    assert env.unwrapped.suite.score_step(env.unwrapped, step) == {"evidence_recall": 0, "evidence_share": 0}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda sample: sample["qa"][1].pop("answer"), r"conversation 2: `qa\[1\]` has no `answer`"),
        (lambda sample: sample["qa"][1].update(category=6), r"qa\[1\].category"),
        (lambda sample: sample["conversation"].update(session_2_date_time="8/5/23"), "session_2_date_time"),
        (lambda sample: sample["conversation"]["session_2"][0].pop("text"), "`session_2`.*`text`"),
        (lambda sample: sample.update(conversation={}), "no `session_1`"),
        (lambda sample: sample.update(sample_id="conv-1"), "used twice"),
    ],
)
def test_malformed_conversation_raises(tmp_path, corrupt, message):
    second = make_locomo_conversation("conv-2")
    corrupt(second)
    with pytest.raises(InputError, match=message):
        gym.make(ID, path=write_locomo(tmp_path, [make_locomo_conversation(), second]))


def test_missing_file_error_names_the_download_command(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCOMO_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"locomo10\.json.*ctwm-gym data locomo"):
        gym.make(ID)


def test_official_file_is_fully_parsed(real_data, tmp_path):
    samples = json.loads(lzma.decompress((real_data / "conversations" / "locomo5.json.xz").read_bytes()))
    env = gym.make(ID, path=write_locomo(tmp_path, samples)).unwrapped
    conversations = [env.load(name) for name in env.episode_ids()]
    assert [len(questions) for questions in conversations] == [199, 105, 193, 260, 242]
    assert sum(len(session.turns) for first, *_ in conversations for session in first.sessions) == 2760
    assert sum(not question.evidence for questions in conversations for question in questions) == 2


def test_splits_partition_the_conversations(tmp_path):
    names = [f"conv-{number}" for number in (26, 30, 41, 42, 43)]
    path = write_locomo(tmp_path, list(map(make_locomo_conversation, names)))
    test, train = (gym.make(ID, path=path, split=split).unwrapped for split in ("test", "train"))
    assert [options["conversation"] for options in test.episodes()] == ["conv-26", "conv-42"]
    assert [options["conversation"] for options in train.episodes()] == ["conv-30", "conv-41", "conv-43"]
    assert {test.reset() and test.questions[0].id for _ in range(6)} == {"conv-26/0", "conv-42/0"}
    with pytest.raises(InputError, match="'conv-30' is not in split='test'"):
        test.reset(options={"conversation": "conv-30"})
    with pytest.raises(InputError, match="no episodes in split='validation'"):
        gym.make(ID, path=path, split="validation").reset()
