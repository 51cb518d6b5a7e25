import pickle
from datetime import date

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctwm_gym.memory import Budget, make_policy, parse
from ctwm_gym.memory.ctwm.conversation.history import WordIndex
from ctwm_gym.memory.ctwm.conversation.query import find_periods
from ctwm_gym.memory.terms import extract_terms
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.tokens import estimate_tokens
from ctwm_gym.wrappers import CTWMMemory
from tests.envs.longmemeval.sample import SMALL_TALK, go_to_question, write_questions

NOW = "2023-05-30T18:00"


def store_sessions(sessions, speakers=("user", "assistant"), memory="ctwm", **options):
    policy = make_policy(memory, **options)
    policy.reset(0)
    for time, turns in sorted({**SMALL_TALK, **sessions}.items()):
        facts = tuple(Fact(text, speaker=speakers[n % len(speakers)], time=time) for n, text in enumerate(turns))
        policy.observe("next", Percept(f"at {time}", None, ("next",), facts, time=time))
    return policy


def recall_question(policy, question, budget=200):
    percept = Percept("question", question, time=NOW)
    policy.observe("next", percept)
    return policy.recall(percept, Budget(budget))


def get_ranked_facts(policy, question):
    recall_question(policy, question)
    return [placement.record.fact for placement in policy.explain()]


def get_ranked_texts(policy, question):
    return [turn.text for turn in get_ranked_facts(policy, question)]


@pytest.mark.parametrize("question_id", ["ferret", "kites", "locker", "repair", "novel", "dinner"])
def test_each_type_of_evidence_is_shown_with_its_speaker_and_date(tmp_path, question_id):
    env = gym.make("CTWM-LongMemEval-v0", path=write_questions(tmp_path))
    _, info = go_to_question(CTWMMemory(env, budget=90), question_id)
    for turn in env.unwrapped.question.evidence:
        assert f"{turn.speaker}: {turn.text}" in info["memory_context"]
        day = date.fromisoformat(turn.time[:10])
        assert f"\n{day.day} {day:%B} " in info["memory_context"]
    assert info["memory_tokens"] <= 90


@pytest.mark.parametrize(
    ("when", "correction"),
    [
        ("2023-05-10T10:00", "My dentist appointment is on Thursday."),
        ("2023-05-10T10:00", "Change of plans! Dr Okafor can only see me on Thursday."),
        ("2023-05-10T10:00", "The dentist moved my appointment to Thursday, since the surgery is being painted."),
        (None, "Scratch that, it's Thursday."),
        (None, "Actually, Thursday suits them better."),
    ],
)
def test_a_later_correction_outranks_what_it_corrects(when, correction):
    plan = "My dentist appointment is on Monday, with Dr Okafor. I booked the dentist appointment today."
    sessions = {"2023-05-01T10:00": [plan, "Noted."]}
    sessions.setdefault(when or "2023-05-01T10:00", []).append(correction)
    assert get_ranked_texts(store_sessions(sessions), "When is my dentist appointment?")[:2] == [correction, plan]


def test_a_later_mention_does_not_outrank_a_past_event():
    event, mention = "I bought the kayak yesterday.", "Is a roof rack worth buying for a kayak?"
    policy = store_sessions({"2023-05-01T10:00": [event], "2023-05-10T10:00": ["Hello.", "Hi.", mention]})
    assert get_ranked_texts(policy, "When did I buy the kayak?")[:2] == [event, mention]


def test_unrelated_retraction_is_not_promoted():
    plan = "My dentist appointment is on Monday."
    policy = store_sessions({"2023-05-01T10:00": [plan], "2023-05-10T10:00": ["Change of plans: the picnic is off."]})
    assert get_ranked_texts(policy, "When is my dentist appointment?")[0] == plan


@pytest.mark.parametrize(
    ("when", "dish"),
    [("two weeks ago", "risotto"), ("last Friday", "curry"), ("in March", "stew"), ("on 12 April 2023", "pie")],
)
def test_question_date_selects_the_turn(when, dish):
    days = {"03-08": "stew", "04-12": "pie", "05-16": "risotto", "05-26": "curry", "05-29": "soup"}
    policy = store_sessions({f"2023-{day}T19:00": [f"I cooked a {name} today."] for day, name in days.items()})
    assert get_ranked_texts(policy, f"What did I cook {when}?")[0] == f"I cooked a {dish} today."


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("10 days ago", ["2023-05-19", "2023-05-21"]),
        ("a couple of weeks ago", ["2023-05-13", "2023-05-19"]),
        ("twenty-one days ago", ["2023-05-08", "2023-05-10"]),
        ("a hundred and five days ago", ["2023-02-13", "2023-02-15"]),
        ("two and a half months ago", ["2023-03-06", "2023-03-26"]),
        ("a year and a half ago", ["2021-07-31", "2022-03-28"]),
        ("a fortnight ago", ["2023-05-13", "2023-05-19"]),
        ("the third of March twenty twenty-one", ["2021-03-02", "2021-03-04"]),
        ("on May the twenty-first", ["2023-05-20", "2023-05-22"]),
        ("last Tuesday", ["2023-05-23", "2023-05-24"]),
        ("over the past weekend", ["2023-05-27", "2023-05-29"]),
        ("in the last 3 days", ["2023-05-26", "2023-05-30"]),
        ("last month", ["2023-04-01", "2023-05-30"]),
        ("in December", ["2022-12-01", "2022-12-31"]),
        ("February 2020", ["2020-02-01", "2020-02-29"]),
        ("on March 3rd, 2021", ["2021-03-02", "2021-03-04"]),
        ("on 2023-01-15", ["2023-01-14", "2023-01-16"]),
        ("in 2021", ["2021-01-01", "2021-12-31"]),
        ("May I ask about February 30?", []),
        ("how many days ago", []),
        ("the last day of the course", []),
    ],
)
def test_find_periods(text, days):
    assert [day.isoformat() for period in find_periods(text, date(2023, 5, 30))[0] for day in period] == days


@pytest.mark.parametrize(("name", "answer"), [("Ines", "I play the cello."), ("Will", "I play the oboe.")])
def test_named_speaker_ranks_first(name, answer):
    policy = store_sessions({"2023-05-01T10:00": ["I play the cello.", "I play the oboe."]}, ("Ines", "Will"))
    assert get_ranked_texts(policy, f"What does {name} play, and will it be loud?")[0] == answer


def test_a_reply_is_found_by_the_question_that_it_answers():
    talk = ["Nice weather.", "It is.", "Where did you spend your honeymoon?", "In Madeira!", "Oh.", "Yes."]
    policy = store_sessions({"2023-05-01T10:00": talk}, ("Ines", "Omar"))
    assert "In Madeira!" in get_ranked_texts(policy, "Where was Omar's honeymoon?")[:2]


@pytest.mark.parametrize(
    ("question", "speaker"),
    [
        ("Which tent did you suggest?", "assistant"),
        ("Remind me what colour my tent is.", "user"),
        ("Can you suggest a tent for me?", "user"),
    ],
)
def test_question_determines_the_target_speaker(question, speaker):
    policy = store_sessions({"2023-05-01T10:00": ["The tent is green.", "The tent to get is the Fjord."]})
    assert get_ranked_facts(policy, question)[0].speaker == speaker


def test_short_replies_do_not_classify_the_user_as_verbose():
    story = "Lola saw the vet. " + "It was a long morning for all of us, and the traffic was slow. " * 4
    policy = store_sessions({f"2023-03-{day:02}T10:00": [story, "Lola!"] for day in range(1, 25)})
    assert get_ranked_texts(policy, "Did Lola see the vet?")[0] == story


def test_hypernym_matches_its_hyponyms():
    policy = store_sessions({"2023-04-01T10:00": ["Thanks.", "Sure.", "The hamster escaped."]})
    assert get_ranked_texts(policy, "Which pets do I have?")[0] == "The hamster escaped."


def test_a_fact_in_a_pasted_document_is_found_among_turns_that_share_some_of_its_words():
    filler = "".join(f"Row {n} of the inventory lists shelves and crates. " for n in range(900))
    sessions = {f"2023-03-{day:02}T10:00": [f"I oiled my gate for {day} minutes.", "Good."] for day in range(1, 20)}
    sessions["2023-04-01T10:00"] = ["Hello.", "Hi.", f"{filler}The side gate's code is 4711. {filler}"]
    recall = recall_question(store_sessions(sessions), "What is the code of the side gate?", budget=120)
    assert "The side gate's code is 4711." in recall.text
    assert recall.tokens <= 120


def test_relevant_sentence_is_selected_before_the_rest_of_its_turn():
    turn = "Could you plan a long picnic by the lake for all six of us? I paid 40 euros for the kayak last week."
    recall = recall_question(store_sessions({"2023-05-01T10:00": [turn]}), "How much was the kayak?", budget=36)
    assert "user: ... I paid 40 euros for the kayak last week." in recall.text
    assert "picnic" not in recall.text


@pytest.mark.parametrize("memory", ["ctwm", "topk"])
@pytest.mark.parametrize("copies", [9, 80])
@pytest.mark.parametrize(
    "old", ["My gym is Atlas Fitness.", "Note {}. My gym is  Atlas fitness!", "My gym is Atlas, week {}."]
)
@pytest.mark.parametrize("update", ["I switched to the gym called Borealis.", "These days the gym I use is Borealis."])
def test_duplicates_do_not_displace_an_update(memory, copies, old, update):
    sessions = {f"2023-01-{1 + n // 4:02}T1{n % 4}:00": [old.format(n)] for n in range(copies)}
    sessions["2023-04-01T10:00"] = ["Hello.", "Hi.", update]
    recall = recall_question(store_sessions(sessions, memory=memory), "Which gym is mine?", budget=60)
    assert "Borealis" in recall.text
    assert "Atlas" in recall.text


@pytest.mark.parametrize("old", ["I live in York.", "I live in York, {} miles from the sea."])
def test_duplicates_do_not_displace_an_update_without_query_terms(old):
    sessions = {f"2023-01-0{n}T10:00": [old.format(n), "Nice."] for n in range(1, 10)}
    policy = store_sessions(sessions | {"2023-04-01T10:00": ["Hi.", "Hi.", "I moved to Leeds last week."]})
    assert "Leeds" in recall_question(policy, "Where do I live?", budget=80).text


@pytest.mark.parametrize("before", [[], ["Send me the manual."]])
def test_only_document_with_all_terms_ranks_first(before):
    filler = "".join(f"Row {n} lists shelves and crates. " for n in range(1300))
    sessions = {f"2023-03-{n:02}T10:00": [f"My printer gave code {n}.", f"Try gate {n}."] for n in range(1, 28)}
    sessions["2023-04-01T10:00"] = [*before, f"{filler}The gate code is 4711. {filler}"]
    assert (
        "The gate code is 4711." in recall_question(store_sessions(sessions), "What is my gate code?", budget=125).text
    )


def test_latest_duplicate_ranks_first_unless_the_question_has_a_date():
    york, leeds = "My office is in York.", "My office is in Leeds."
    policy = store_sessions(
        {"2023-01-05T10:00": [york], "2023-02-05T10:00": [leeds], "2023-04-05T10:00": ["Hi.", "Hi.", york]}
    )
    assert [turn.time[:7] for turn in get_ranked_facts(policy, "Where is my office?")[:2]] == ["2023-04", "2023-02"]
    assert get_ranked_facts(policy, "Where was my office in January?")[0].time[:7] == "2023-01"


def test_duplicates_are_shown_if_the_budget_allows():
    policy = store_sessions({f"2023-03-{day:02}T10:00": ["I swam in the lido."] for day in range(1, 5)})
    assert recall_question(policy, "How many times did I swim?", budget=200).text.count("I swam in the lido.") == 4


def test_turns_of_one_day_are_rendered_chronologically():
    policy = store_sessions({"2023-05-01T09:00": ["My drink is cocoa."], "2023-05-01T18:00": ["My drink is cider."]})
    assert (
        "\n1 May user: My drink is cocoa.\nuser: My drink is cider."
        in recall_question(policy, "What is my drink?").text
    )


@pytest.mark.parametrize(
    ("question", "answer", "other"),
    [
        ("我的猫叫什么名字", "我的猫叫豆腐。", "我的天气很好"),
        ("私の猫の名前は何ですか", "うちの猫の名前はタマです。", "今日はいい天気ですね"),
        ("제 고양이 이름이 뭐예요", "고양이의 이름은 나비입니다.", "오늘 날씨가 좋아요"),
        ("แมวของฉันชื่ออะไร", "ที่บ้านแมวของฉันชื่อมะลิ", "วันนี้อากาศดีมาก"),
        ("ແມວຂອງຂ້ອຍຊື່ຫຍັງ", "ແມວຂອງຂ້ອຍຊື່ມີມີ", "ມື້ນີ້ອາກາດດີ"),
        ("ကျွန်တော့်ကြောင်နာမည်ဘာလဲ", "ကျွန်တော့်ကြောင်နာမည်ကမီမီ", "ဒီနေ့ရာသီဥတုကောင်းတယ်"),
    ],
)
def test_scripts_without_spaces_are_searched(question, answer, other):
    sessions = {f"2023-03-{day:02}T10:00": [f"{other} {day}"] for day in range(2, 28)}
    assert get_ranked_texts(store_sessions(sessions | {"2023-03-01T10:00": [answer]}), question)[0] == answer


def test_name_matches_other_speakers_turns_in_a_group():
    talk = ["The report is late.", "The report went to Priya.", "Good morning."]
    policy = store_sessions({"2023-05-01T10:00": talk}, ("Ines", "Omar", "Priya"))
    ranked = get_ranked_texts(policy, "What was sent to Priya?")
    assert ranked.index(talk[1]) < ranked.index(talk[0])


def test_the_summary_counts_every_other_turn_and_gives_the_days_of_those_on_the_subject():
    sessions = {f"2023-03-{1 + n // 4:02}T1{n % 4}:00": [f"I swam {n} laps in the lido."] for n in range(100)}
    policy = store_sessions(sessions)
    recall = recall_question(policy, "How many laps did I swim in the lido?", budget=1000)
    related, more = parse(recall.text).groups
    unshown = [record.fact for record in policy.held() if record not in recall.shown and "lido" in record.fact.text]
    assert (related.label, related.count) == ("related", len(unshown))
    assert related.members[0] == unshown[-1].time[:10]
    assert len(recall.shown) + related.count + more.count == len(policy.store)


def test_incremental_index_matches_a_rebuilt_index():
    def run(ask_each_step):
        policy = store_sessions({}, capacity=14)
        for n in range(8):
            fact = Fact(f"I planted {n} roses.", speaker="user", time=f"2023-05-{22 + n}T10:00")
            percept = Percept(f"s{n}", None, facts=(fact,))
            policy.observe("next", percept)
            if ask_each_step:
                policy.recall(Percept("question", "roses"), Budget(100))
        return policy

    queried_policy = run(True)
    recall = recall_question(pickle.loads(pickle.dumps(queried_policy)), "How many roses did I plant?", 5000)
    assert recall == recall_question(run(False), "How many roses did I plant?", 5000)
    assert set(recall.shown) == set(queried_policy.held())


@given(st.lists(st.text(st.characters(exclude_categories=())), max_size=6), st.text(), st.integers(0, 300))
def test_any_text_stays_within_any_budget(turns, question, budget):
    recall = recall_question(store_sessions({"2023-05-01T10:00": turns, "some day": turns}), question, budget)
    assert estimate_tokens(recall.text) <= budget


def test_terms_ignore_case_accents_suffixes_and_stop_words():
    assert (
        extract_terms("I BOUGHT the Cafés\u2019 crêpes")
        == extract_terms("buying cafe crepe")
        == ["buy", "cafe", "crepe"]
    )
    assert extract_terms("\u3053\u3099") == extract_terms("\u3054")
    assert extract_terms("Привет, 東京") == ["привет", "東", "京", "東京"]


WORDS = "try tried trying hope hoping hop bought buy buyer goes went go sensibility sensible dying die skies sky é"


@given(st.lists(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=12)).map(" ".join), min_size=2))
def test_the_word_index_counts_each_term_in_each_text(turns):
    index = WordIndex()
    index.extend(turns[:1])
    index.extend(turns[1:])
    for term in extract_terms(" ".join([WORDS, *turns])):
        expected = [extract_terms(turn).count(term) for turn in turns]
        assert index.count_terms([term]).tolist() == expected


@pytest.mark.parametrize(("item", "drink"), [("third", "Absinthe"), ("2nd", "Vermouth"), ("last", "Campari")])
def test_list_item_is_found_by_ordinal(item, drink):
    drinks = ["Gin", "Vermouth", "Absinthe", "Rum", "Tequila", "Brandy", "Campari"]
    listed = "\n".join(f"{n}. {each} keeps well and mixes with most things." for n, each in enumerate(drinks, 1))
    policy = store_sessions({"2023-05-02T10:00": ["Any ideas?", f"Stock these bottles:\n{listed}"]})
    assert drink in recall_question(policy, f"What was the {item} bottle that you recommended?", 45).text


def test_a_number_counts_most_in_the_sentence_that_matches():
    beside, within = "I keep bees on the roof. I am 12 minutes away.", "I keep 12 bees on the roof. I am minutes away."
    policy = store_sessions({"2023-05-02T10:00": [within], "2023-05-03T10:00": [beside]})
    assert get_ranked_texts(policy, "How many bees did I have in May?")[:2] == [within, beside]


def test_only_exact_match_is_promoted():
    filler = "There is a good deal more that could be said here. " * 40
    talks = {f"2023-04-{day:02}T10:00": [f"I like my copper pan {day}.", filler] for day in range(1, 9)}
    talks |= {f"2023-03-{day:02}T10:00": [f"I like my lantern {day}.", filler] for day in range(1, 9)}
    exact = f"{filler * 4}A copper lantern hangs there."
    policy = store_sessions(talks | {"2023-05-02T10:00": ["Hello.", filler, "Go on.", exact]})
    assert exact in get_ranked_texts(policy, "Where is the copper lantern?")[:5]


def test_a_short_turn_between_two_people_is_shown_whole_or_not_at_all():
    turns = [f"Good to hear from you, as ever! I went to pottery class {n}. It was the best yet." for n in range(20)]
    recall = recall_question(
        store_sessions({"2023-05-02T10:00": turns}, ("Ann", "Bo")), "Who went to pottery class?", 120
    )
    assert recall.text.count("pottery") == sum(turn in recall.text for turn in turns) > 1
