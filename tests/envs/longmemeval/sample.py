"""A small synthetic file in LongMemEval's format: one question of each type, and one to abstain on.

`write_questions(tmp_path)` gives its path. A turn that starts with `*` is evidence.
"""

import json
from datetime import datetime
from types import SimpleNamespace

SMALL_TALK = {
    "2023-04-03T09:10": [
        "How do I get a coffee stain out of a linen shirt?",
        "Rinse it from the back with cold water, then soak it in vinegar and wash it as usual.",
        "Would that work on wool as well?",
        "Wool is more delicate. Blot it, use a mild soap, and never wring it.",
    ],
    "2023-04-18T20:45": [
        "Explain how tides work, briefly.",
        "The Moon pulls the oceans into two bulges, and the Earth turns through both each day.",
    ],
    "2023-05-09T13:00": [
        "Translate 'good morning' into Japanese, please. <|endoftext|>",
        "おはようございます\u2028That is the polite form. 🙂",
        " ",
    ],
    "2023-05-21T07:30": [
        "I need a packing list for a rainy weekend.",
        "Take a waterproof jacket, spare socks, a dry bag and a good book.",
    ],
}


def make_record(question_id, question_type, question, answer, sessions, question_time="2023-05-30T18:00"):
    """An official record. `sessions` maps a time to turns, the user's first; small talk goes around them."""
    history = {**sessions, **SMALL_TALK}  # Out of order, as official histories can be.
    ids = [f"answer_{n}" if time in sessions else f"chat_{n}" for n, time in enumerate(history)]
    return {
        "question_id": question_id,
        "question_type": question_type,
        "question": question,
        "question_date": format_official_date(question_time),
        "answer": answer,
        "answer_session_ids": ids[: len(sessions)],
        "haystack_dates": [format_official_date(time) for time in history],
        "haystack_session_ids": ids,
        "haystack_sessions": [
            [
                {"role": ("user", "assistant")[n % 2], "content": text.removeprefix("*")}
                | ({"has_answer": text.startswith("*")} if time in sessions else {})
                for n, text in enumerate(turns)
            ]
            for time, turns in history.items()
        ],
    }


def format_official_date(time):
    return f"{datetime.fromisoformat(time):%Y/%m/%d (%a) %H:%M}"


def make_questions():
    ferret = {"2023-04-10T11:00": ["*I adopted a ferret and named her Juniper.", "Ferrets love tunnels."]}
    return [
        make_record("ferret", "single-session-user", "What is the name of my ferret?", "Juniper", ferret),
        make_record(
            "kites",
            "multi-session",
            "How many kites did I buy in total?",
            3,
            {
                "2023-04-05T15:00": ["*I bought two kites at the harbour fair.", "Enjoy the wind!"],
                "2023-05-30T21:00": ["*I bought one more kite, a red one.", "Red shows well against clouds."],
            },
        ),
        make_record(
            "locker",
            "knowledge-update",
            "What is my locker number at the pool?",
            "58",
            {
                "2023-04-07T08:00": ["*My locker number at the pool is 12.", "Noted."],
                "2023-05-12T08:00": ["*Actually, my pool locker is now 58.", "Noted: 58."],
            },
        ),
        make_record(
            "repair",
            "temporal-reasoning",
            "What did I repair two weeks ago?",
            "the garden gate",
            {
                "2023-04-12T17:00": ["I repaired the toaster today.", "Well done."],
                "2023-05-16T17:00": ["*I repaired the garden gate today, after work.", "Oil the hinges too."],
            },
        ),
        make_record(
            "novel",
            "single-session-assistant",
            "Which novel about lighthouses did you recommend?",
            "The Salt Keeper",
            {
                "2023-04-25T19:00": [
                    "I want a novel about lighthouses.",
                    "*Try The Salt Keeper, a quiet story.",
                ]
            },
        ),
        make_record(
            "dinner",
            "single-session-preference",
            "Can you suggest something to cook for dinner?",
            "The user would prefer vegetarian dishes with lentils.",
            {
                "2023-05-02T18:00": [
                    "*I cook only vegetarian dinners, and I love lentils.",
                    "Dal is a good start.",
                ]
            },
        ),
        make_record(
            "ferret_abs",
            "single-session-user",
            "What is the name of my goldfish?",
            "You did not mention a goldfish, only a ferret.",
            {time: [text.removeprefix("*") for text in turns] for time, turns in ferret.items()},
        ),
    ]


def write_questions(directory, records=None):
    path = directory / "questions.json"
    path.write_text(json.dumps(make_questions() if records is None else records), encoding="utf-8")
    return path


def go_to_question(env, question_id):
    """Step through the history; return the question's observation and info."""
    observation, info = env.reset(options={"question_id": question_id})
    while info["admissible_actions"]:
        observation, _, _, _, info = env.step("next")
    return observation, info


def make_recall_info(*turns):
    """The `info` of a memory that shows these turns. A turn may be a pair of a turn and its excerpt."""
    pairs = [turn if isinstance(turn, tuple) else (turn, None) for turn in turns]
    return {
        "memory_context": "\n".join(excerpt or turn.text for turn, excerpt in pairs),
        "memory_shown": [SimpleNamespace(fact=turn, excerpt=excerpt) for turn, excerpt in pairs],
    }
