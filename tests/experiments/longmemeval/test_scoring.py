import hashlib
import random
from math import log2

import gymnasium as gym
import pytest

from ctwm_gym.agents.episode import iter_steps
from ctwm_gym.decision import Decision
from ctwm_gym.envs.conversation import Listener, Question, normalized_match
from ctwm_gym.envs.longmemeval import LongMemEvalEnv, QuestionFile, key_sentences
from ctwm_gym.experiments.longmemeval import score_episode
from ctwm_gym.suite import Evidence
from ctwm_gym.wrappers import FullHistoryMemory
from tests.envs.longmemeval.sample import go_to_question, make_recall_info, make_record, write_questions

TURN = "Hello there. I adopted a ferret.\nHer name is Juniper. What should she eat?"


def make_question_env(tmp_path, sessions):
    env = gym.make(
        "CTWM-LongMemEval-v0", path=write_questions(tmp_path, [make_record("q", "t", "Who?", "A", sessions)])
    )
    go_to_question(env, "q")
    return env, env.unwrapped.question


def test_only_whole_turns_are_evidence_recall(env):
    go_to_question(env, "kites")
    first, second = env.unwrapped.question.evidence
    cut = (second, "I bought one more")
    for shown, expected in (((first, second), (1, 0, 1)), ((first, cut), (0, 1, 0.5)), ((first,), (0, 0, 0.5))):
        scores = score_episode(env, make_recall_info(*shown))
        assert (scores["evidence_recall"], scores["partly_shown"], scores["evidence_share"]) == expected
        assert "key_sentence_recall" not in scores


@pytest.mark.parametrize(
    ("excerpt", "recall"),
    [
        (None, 1),
        ("... I adopted a ferret. Her name is Juniper. ...", 1),
        ("I adopted a ferret. ... What should she eat?", 0),
        ("I adopted a ferret. Her name is", 0),
    ],
)
def test_key_sentence_recall_needs_every_key_sentence(tmp_path, monkeypatch, excerpt, recall):
    name = hashlib.sha256(TURN.encode()).hexdigest()[:12]
    monkeypatch.setattr(key_sentences, "_load_spans", lambda: {"q": {name: [(13, 32), (33, 53)]}})
    env, question = make_question_env(tmp_path, {"2023-04-10T11:00": [f"*{TURN}"]})
    assert score_episode(env, make_recall_info((question.evidence[0], excerpt)))["key_sentence_recall"] == recall


def test_shipped_labels_cover_the_real_questions(real_questions):
    file = QuestionFile(real_questions)
    answerable = [file[name] for name in file.ids() if "_abs" not in name]
    needed = [key_sentences.get_key_sentences(question) for question in answerable]
    assert len(needed) == 187
    assert all(turns and all(parts and all(parts) for _, parts in turns) for turns in needed)


@pytest.mark.parametrize("as_records", [True, False])
@pytest.mark.parametrize("duplicate", ["I swam today.", "*I swam today.", "You wrote: I swam today. Well done!"])
def test_duplicate_of_the_evidence_is_not_the_evidence(tmp_path, duplicate, as_records):
    env, question = make_question_env(
        tmp_path, {"2023-04-10T11:00": ["*I swam today."], "2023-04-11T11:00": [duplicate]}
    )
    evidence, other = (turn for session in question.sessions for turn in session.turns if "swam" in turn.text)
    for shown, recall in (([other], 0), ([evidence, other], 1)):
        info = make_recall_info(*shown) | ({} if as_records else {"memory_shown": ()})
        assert score_episode(env, info)["evidence_recall"] == recall


def test_one_record_shows_one_of_two_identical_turns(tmp_path):
    env, question = make_question_env(tmp_path, {"2023-04-10T11:00": ["*Another lap.", "Good.", "*Another lap."]})
    assert score_episode(env, make_recall_info(question.evidence[0]))["evidence_share"] == 0.5


def test_official_metrics_read_the_ranking_and_not_the_order_shown(env):
    go_to_question(env, "kites")
    question = env.unwrapped.question
    stain, reply, wool, _ = question.sessions[0].turns
    ranking = make_recall_info(stain, reply, wool, *question.evidence)["memory_shown"]
    scores = score_episode(env, make_recall_info(*question.evidence) | {"memory_ranking": ranking})
    assert [scores[f"turn_recall_any@{k}"] for k in (1, 3)] == [0, 1]
    assert [scores[f"turn_recall_all@{k}"] for k in (3, 5)] == [0, 1]
    assert scores["turn_ndcg_any@5"] == pytest.approx((1 / log2(3) + 1 / 2) / 2)
    # Three sessions span four turns, and the gain is that of the turns.
    assert (scores["session_recall_all@3"], scores["session_ndcg_any@3"]) == (1, scores["turn_ndcg_any@5"])


def compute_official_metrics(ranked, k):
    """`ranked` holds (session, turn, is evidence) for every turn of the user. Gives any, all and NDCG by level."""
    relevant = [is_evidence for *_, is_evidence in ranked]
    by_session = [(session, is_evidence) for session, _, is_evidence in ranked]
    session_depth = k
    while session_depth <= len(ranked) and len(set(by_session[:session_depth])) < k:
        session_depth += 1
    for level, documents, depth in (("turn", ranked, k), ("session", by_session, session_depth)):
        is_retrieved = [document in documents[:depth] for document in documents if document[-1]]
        gain, best = (
            hits[0] + sum(hit / log2(rank) for rank, hit in enumerate(hits[1:depth], 2))
            for hits in (relevant, sorted(relevant, reverse=True))
        )
        yield from {f"{level}_recall_any": any(is_retrieved), f"{level}_recall_all": all(is_retrieved)}.items()
        yield f"{level}_ndcg_any", gain / best


@pytest.mark.parametrize("seed", range(10))
def test_official_metrics_match_the_official_rules(tmp_path, seed):
    rng = random.Random(seed)
    sessions = {
        f"2023-03-{day:02}T10:00": [f"{'*' * (rng.random() < 0.15 or day + n == 1)}{day}.{n}" for n in range(6)]
        for day in range(1, 13)
    }
    env, question = make_question_env(tmp_path, sessions)
    turns = [turn for session in question.sessions for turn in session.turns]
    rng.shuffle(turns)
    scores = score_episode(env, make_recall_info(*turns))
    ranked = [(turn.time, turn.text, turn in question.evidence) for turn in turns if turn.speaker == "user"]
    for k in (1, 3, 5, 10, 30, 50):
        for name, value in compute_official_metrics(ranked, k):
            assert scores[f"{name}@{k}"] == pytest.approx(float(value)), (name, k)


def test_abstention_is_not_scored(env):
    assert score_episode(env, go_to_question(env, "ferret_abs")[1]) == {}


class FixedReplyAgent(Listener):
    def __init__(self, decision):
        self.decision = decision

    def act(self, observation, info):
        return Decision("next") if info["admissible_actions"] else self.decision


class OwnQuestions(LongMemEvalEnv):
    pass


@pytest.mark.parametrize(
    ("decision", "score", "label", "answer"),
    [
        (Decision("Juniper"), 1, "evidence shown", "Juniper"),
        (Decision("", failure="context overflow"), 0, "evidence missed", "none: context overflow"),
    ],
)
def test_subclass_scores_and_explains_the_answer(path, decision, score, label, answer):
    env = OwnQuestions(path)
    *_, last = iter_steps(FullHistoryMemory(env), FixedReplyAgent(decision), options={"question_id": "ferret"})
    scores, verdict = env.suite.score_step(env, last), env.suite.verdict(env, last)
    assert (scores["answer_match"], scores["evidence_recall"], verdict.label) == (score, score, label)
    assert [text for _, text in verdict.details] == ["What is the name of my ferret?", "Juniper", answer]
    assert verdict.evidence == (Evidence("I adopted a ferret and named her Juniper.", bool(score)),)


@pytest.mark.parametrize(
    ("question", "answer", "reply", "expected"),
    [
        ("我的猫叫什么名字", "小白", "你的猫叫小白。", True),
        ("我的猫叫什么名字", "小白", "你的猫叫小黑。", False),
        ("我买了几个风筝", "3", "你一共买了三个风筝。", True),
        ("我买了几个风筝", "三个", "十三个", False),
        ("どこに住んでいますか", "札幌", "あなたは今、札幌に住んでいます。", True),
        ("제가 어디에 살아요?", "서울", "당신은 서울에 살고 있습니다.", True),
        ("제가 어디에 살아요?", "서울", "부산입니다.", False),
        ("How many kites?", "3", "3 kites: 2 at the fair and 1 later.", True),
        ("How many kites?", "3", "2, 3 or 4", False),
        ("How many kites in 2023?", "3", "In 2023 you bought 3.", True),
        ("How many kites?", "3", "Unknown. 3", False),
        ("Did I go?", "No.", "yes no", False),
        ("Which day?", "Friday", "Monday Tuesday Wednesday Thursday Friday Saturday Sunday", False),
        ("How long?", "14 days. 15 days (including the last day) is also acceptable.", "15 days", True),
    ],
)
def test_reward_accepts_one_answer_in_any_script(question, answer, reply, expected):
    assert normalized_match(Question(id="q", type="t", text=question, answer=answer, sessions=()), reply) is expected


@pytest.mark.parametrize("separator", [" ", ",", ", ", "\n"])
@pytest.mark.parametrize("numbers", [range(1, 101), range(1, 21), range(1, 6), (2, 3, 4, 5, 10, 20, 100)])
def test_reward_uses_only_first_number_of_list(numbers, separator):
    reply = separator.join(map(str, numbers))
    questions = [Question(id="q", type="t", text="How many?", answer=str(n), sessions=()) for n in numbers[1:]]
    assert not any(normalized_match(question, reply) for question in questions)
