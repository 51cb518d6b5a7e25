"""Writes the log that `CTWM-Logs-v0` plays by default: `python -m benchmarks.make_sample_log`.

A scripted agent works at a parcel desk. The customer names parcels and pick-up points in plain words, and the tools
take ids that the agent saw between one and ten steps earlier. All the people and places are made up.
"""

import json
import random
from pathlib import Path
from typing import Any

SAMPLE_PATH = Path(__file__).parent.parent / "envs" / "logs" / "sample.jsonl"
EPISODE_COUNT = 20
SYSTEM_PROMPT = "You work at a parcel desk. Look up the account, and confirm with the customer before any change."
NAMES = ["Ada Brook", "Bo Lindqvist", "Chidi Eze", "Dana Novak", "Emil Roth", "Farah Aziz", "Gus Moreau"]
CONTENTS = ["kettle", "bicycle pump", "winter coat", "desk lamp", "chess set", "tent", "headphones", "atlas"]
TOWNS = ["Ashby", "Brindle", "Corwick", "Dunmere", "Eastfold"]
LOCATIONS = ["library", "station", "pharmacy", "bakery", "swimming pool", "petrol station"]
SMALL_TALK = [
    ("How long does a pick-up point keep a parcel?", "It keeps a parcel for seven days, and then returns it."),
    ("Could a neighbour collect it for me?", "Yes, anyone who has the collection message can collect it."),
    ("Does moving a parcel delay it?", "It usually adds one working day."),
]

Json = dict[str, Any]


class Conversation:
    """Messages in OpenAI's chat format."""

    def __init__(self) -> None:
        self.messages: list[Json] = [{"role": "system", "content": SYSTEM_PROMPT}]

    def add_message(self, role: str, text: str) -> None:
        self.messages.append({"role": role, "content": text})

    def add_calls(self, tool: str, *exchanges: tuple[Json, Any]) -> None:
        """Call a tool once for each pair of arguments and result, in parallel."""
        calls, results = [], []
        for number, (arguments, result) in enumerate(exchanges):
            call_id = f"call_{len(self.messages)}_{number}"
            function = {"name": tool, "arguments": json.dumps(arguments)}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})
        self.messages += [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def make_parcel(rng: random.Random, contents: str) -> Json:
    scans = [{"depot": town, "day": f"2025-03-{day:02}"} for day, town in enumerate(rng.sample(TOWNS, 2), 10)]
    weight = rng.randint(2, 90) / 10
    return {"parcel_id": f"PX{rng.randint(10000, 99999)}", "contents": contents, "weight_kg": weight, "scans": scans}


def make_point(rng: random.Random, location: str) -> Json:
    hours = f"{rng.randint(6, 9)}:00 to {rng.randint(17, 22)}:00"
    return {"point_id": f"PT{rng.randint(100, 999)}", "place": location, "open": hours, "fee": rng.randint(1, 4)}


def generate_episode(rng: random.Random) -> list[Json]:
    name, town = rng.choice(NAMES), rng.choice(TOWNS)
    account_id = f"{name.split()[0].lower()}_{rng.randint(1000, 9999)}"
    parcels = [make_parcel(rng, contents) for contents in rng.sample(CONTENTS, rng.randint(2, 4))]
    points = [make_point(rng, location) for location in rng.sample(LOCATIONS, 3)]
    payments = [{"payment_id": f"{kind}_{rng.randint(1000, 9999)}", "kind": kind} for kind in ("card", "voucher")]
    listed = [{"parcel_id": parcel["parcel_id"], "status": "sent"} for parcel in parcels]
    account = {"name": name, "town": town, "parcels": listed, "payments": payments}

    chat = Conversation()
    chat.add_message("user", "Hello. I will be away next week, so I would like some parcels sent to a pick-up point.")
    chat.add_message("assistant", "I can arrange that. What is your account id?")
    chat.add_message("user", f"My account id is {account_id}.")
    chat.add_calls("get_account", ({"account_id": account_id}, account))
    lookups = [({"parcel_id": parcel["parcel_id"]}, parcel) for parcel in parcels]
    for batch in [lookups] if rng.random() < 0.3 else [[lookup] for lookup in lookups]:
        chat.add_calls("get_parcel", *batch)
    chat.add_calls("list_pickup_points", ({"town": town}, points))
    locations = ", the ".join(point["place"] for point in points)
    chat.add_message(
        "assistant", f"You have {len(parcels)} parcels on the way. They can go to the {locations}. Which should I move?"
    )
    for parcel in rng.sample(parcels, 2):
        for question, answer in rng.sample(SMALL_TALK, rng.randint(0, 1)):
            chat.add_message("user", question)
            chat.add_message("assistant", answer)
        point, payment = rng.choice(points), rng.choice(payments)
        chat.add_message("user", f"Please send the {parcel['contents']} to the {point['place']}.")
        chat.add_calls(
            "redirect_parcel", ({"parcel_id": parcel["parcel_id"], "point_id": point["point_id"]}, {"ok": True})
        )
        chat.add_message("assistant", f"That is done, for a fee of {point['fee']}. How would you like to pay?")
        chat.add_message("user", f"With my {payment['kind']}, please.")
        charge = {"account_id": account_id, "payment_id": payment["payment_id"], "amount": point["fee"]}
        chat.add_calls("charge", (charge, {"receipt": f"R{rng.randint(100000, 999999)}"}))
        chat.add_message("assistant", "The fee is paid. Is there anything else?")
    chat.add_message("user", "No, that is all. Thank you.")
    return chat.messages


def generate_sample_log() -> str:
    episodes = (
        {"id": f"parcels-{seed}", "messages": generate_episode(random.Random(seed))} for seed in range(EPISODE_COUNT)
    )
    return "".join(json.dumps(episode) + "\n" for episode in episodes)


if __name__ == "__main__":
    SAMPLE_PATH.write_text(generate_sample_log(), encoding="utf-8", newline="\n")
