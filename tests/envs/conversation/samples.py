"""Small synthetic files in the formats of LoCoMo and BEAM."""

import json


def make_locomo_conversation(name="conv-1"):
    def make_turn(dia_id, speaker, text, **fields):
        return {"speaker": speaker, "dia_id": dia_id, "text": text, **fields}

    def make_question(question, category, evidence, **answer):
        return {"question": question, "category": category, "evidence": evidence, **answer}

    return {
        "sample_id": name,
        "conversation": {
            "speaker_a": "Ines",
            "speaker_b": "Tomas",
            "session_10_date_time": "12:05 am on 2 June, 2023",
            "session_10": [
                make_turn("D10:1", "Tomas", "I took up the banjo."),
                make_turn("D10:2", "Ines", "Look who moved in!", blip_caption="a photo of a tortoise", query="SEARCH"),
            ],
            "session_2_date_time": "1:56 pm on 8 May, 2023",
            "session_2": [
                make_turn("D2:1", "Ines", "I sold my canoe last year, in 2022."),
                make_turn("D2:2", "Tomas", "I practise the oboe daily, at the café."),
            ],
            "session_11_date_time": "3:00 pm on 9 June, 2023",
        },
        "session_summary": {"session_2_summary": "SUMMARY"},
        "qa": [
            make_question("Has Tomas played a banjo or an oboe?", 1, ["D2:2; D10:01"], answer="oboe, banjo"),
            make_question("When did Ines sell her canoe?", 2, ["D:2:1", "D", "D9:9"], answer=2022),
            make_question("Would Tomas enjoy a concert?", 3, [], answer="Likely yes; he plays music"),
            make_question("Which animal is in the photo of Ines?", 4, ["D10:2"], answer="a tortoise"),
            make_question("When did Tomas sell his canoe?", 5, ["D2:1"], adversarial_answer="2022"),
        ],
    }


def write_locomo(directory, conversations=None):
    path = directory / "locomo.json"
    conversations = conversations or [make_locomo_conversation(), make_locomo_conversation("conv-2")]
    path.write_text(json.dumps(conversations, ensure_ascii=False, indent=1), encoding="utf-8")
    return path


def write_beam(directory):
    messages = [
        {"role": "user", "id": 0, "time_anchor": "March-15-2024", "content": "My sprint ends on Friday. ->-> 1,1"},
        {"role": "assistant", "id": 1, "content": "Then plan a review."},
        {"role": "user", "id": 2, "content": "The sprint now ends on Monday."},
        {"role": "assistant", "id": 3, "content": "Noted. " + "Keep calm and carry on. " * 200},
    ]
    questions = {
        "abstention": [{"question": "Who is my manager?", "rubric": ["It was never said"]}],
        "knowledge_update": [
            {"question": "When does my sprint end?", "rubric": ["Monday"], "source_chat_ids": {"a": [0], "b": [2]}}
        ],
        "summarization": [{"question": "Summarise my sprint.", "rubric": ["It moved"], "source_chat_ids": [0, [3]]}],
    }
    for chat in ("1", "2"):
        (directory / chat / "probing_questions").mkdir(parents=True)
        (directory / chat / "chat.json").write_text(json.dumps([{"turns": [messages[:2], messages[2:]]}]))
        (directory / chat / "probing_questions" / "probing_questions.json").write_text(json.dumps(questions))
    return directory
