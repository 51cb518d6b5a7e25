"""Six small synthetic games, one of each task type, laid out as the official data is.

`write_games(directory)` returns a `data_dir`. The domain and grammar are ALFWorld's, so they come from the
installed package or the real data, and the test is skipped without either. The `tiny_games` fixture never
skips: it then registers stub rules with the native engine, which applies to this process and its forks only.
"""

import json
import multiprocessing
import operator
import os
import tarfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import pytest

from ctwm_gym.envs.alfworld.rules import DOMAINS, GRAMMARS, hash_domain, hash_grammar

# The official files have a placeholder for the task.
STUB_RULES = ("(define (domain alfred))", '"Your task is to: UNKNOWN GOAL." "Available commands: look"')

# Names are numbered downwards by id, so Cabinet_bar_a is "cabinet 3". The last two cabinets share a location.
RECEPTACLES = {
    "Cabinet_bar_a": ("Cabinet", "a", ["Mug_bar_a"]),
    "Cabinet_bar_b": ("Cabinet", "b", []),
    "Cabinet_bar_c": ("Cabinet", "b", ["Knife_bar_a"]),
    "CounterTop_bar_a": ("CounterTop", "c", ["Apple_bar_a", "Bowl_bar_a", "Egg_bar_a"]),
    "Fridge_bar_a": ("Fridge", "d", ["Apple_bar_b"]),
    "Microwave_bar_a": ("Microwave", "e", []),
    "Shelf_bar_a": ("Shelf", "f", ["DeskLamp_bar_a"]),
    "Shelf_bar_b": ("Shelf", "c", ["Egg_bar_a"]),
    "Sink_bar_a_bar_SinkBasin": ("SinkBasin", "g", []),
}
TRAITS = {
    "pickupable": "Mug Knife Apple Bowl Egg",
    "cleanable": "Mug Knife Apple Bowl Egg",
    "heatable": "Mug Apple Egg",
    "coolable": "Mug Apple Bowl Egg",
    "sliceable": "Apple Egg",
    "isReceptacleObject": "Mug Bowl",
    "toggleable": "DeskLamp",
}


def _build_treatment_goal(kind, capability, result):
    return (
        f"(exists (?r - receptacle) (exists (?o - object) (and ({capability} ?o) (objectType ?o {kind}Type) "
        f"(receptacleType ?r CabinetType) ({result} ?o) (inReceptacle ?o ?r))))"
    )


TASKS = {
    "pick_and_place_simple": (
        "put a mug in shelf",
        "(exists (?r - receptacle) (exists (?o - object) (and (inReceptacle ?o ?r) (objectType ?o MugType) "
        "(receptacleType ?r ShelfType))))",
    ),
    "look_at_obj_in_light": (
        "look at bowl under the desklamp",
        "(exists (?ot - object ?r - receptacle ?a - agent ?l - location) (and (objectType ?ot DeskLampType) "
        "(toggleable ?ot) (isToggled ?ot) (receptacleAtLocation ?r ?l) (atLocation ?a ?l) "
        "(inReceptacle ?ot ?r))) (exists (?o - object ?a - agent) "
        "(and (objectType ?o BowlType) (holds ?a ?o)))",
    ),
    "pick_clean_then_place_in_recep": (
        "put a clean bowl in cabinet",
        _build_treatment_goal("Bowl", "cleanable", "isClean"),
    ),
    "pick_heat_then_place_in_recep": (
        "heat some egg and put it in cabinet",
        _build_treatment_goal("Egg", "heatable", "isHot"),
    ),
    "pick_cool_then_place_in_recep": (
        "put a cool apple in cabinet",
        _build_treatment_goal("Apple", "coolable", "isCool"),
    ),
    "pick_two_obj_and_place": (
        "find two apple and put them in shelf",
        "(exists (?r - receptacle) (exists (?o1 - object) (and (objectType ?o1 AppleType) "
        "(receptacleType ?r ShelfType) (inReceptacle ?o1 ?r) (exists (?o2 - object) (and (not (= ?o1 ?o2)) "
        "(objectType ?o2 AppleType) (receptacleType ?r ShelfType) (inReceptacle ?o2 ?r))))))",
    ),
}


def build_problem(goal):
    declared = {"agent1": "agent", "loc_bar_start": "location"}
    declared |= {"SinkType": "rtype", "ButterKnifeType": "otype"}  # The domain refers to these.
    facts = ["atLocation agent1 loc_bar_start"]
    for receptacle, (kind, position, items) in RECEPTACLES.items():
        location = f"loc_bar_{position}"
        declared |= {receptacle: "receptacle", location: "location", f"{kind}Type": "rtype"}
        facts += [f"receptacleType {receptacle} {kind}Type", f"receptacleAtLocation {receptacle} {location}"]
        facts += [f"openable {receptacle}"] * (kind in ("Cabinet", "Fridge", "Microwave"))
        compatible = "Apple Egg Mug Bowl" if kind in ("Fridge", "Microwave") else TRAITS["pickupable"]
        facts += [f"canContain {kind}Type {sort}Type" for sort in compatible.split()]
        for item in items:
            sort = item.partition("_")[0]
            declared |= {item: "object", f"{sort}Type": "otype"}
            facts += [f"objectType {item} {sort}Type", f"inReceptacle {item} {receptacle}"]
            facts += [f"objectAtLocation {item} {location}"]
            facts += [f"{trait} {item}" for trait, sorts in TRAITS.items() if sort in sorts.split()]
    objects = "\n".join(f"{name} - {type_}" for name, type_ in declared.items())
    init = "\n".join(f"({fact})" for fact in dict.fromkeys(facts))
    body = f"(:objects\n{objects}\n)\n(:init\n{init}\n)\n(:goal (and {goal}))"
    return f"(define (problem tiny)\n(:domain alfred)\n{body})"


@cache
def load_official_rules():
    """ALFWorld's domain and `move` grammar, or None."""
    if package := find_spec("alfworld"):
        data = Path(package.origin).with_name("data")
        return (data / "alfred.pddl").read_text(), (data / "alfred.twl2").read_text()
    if directory := os.environ.get("CTWM_GYM_TEST_DATA"):
        with tarfile.open(Path(directory, "alfworld", "games.tar.xz")) as archive:
            member = next(m for m in archive if "move/" in m.name and m.name.endswith(".tw-pddl"))
            game = json.load(archive.extractfile(member))
        task = game["grammar"].partition("Your task is to: ")[2].partition('."')[0]
        return game["pddl_domain"], game["grammar"].replace(task, "UNKNOWN GOAL")
    return None


def get_game_path(data_dir, task_type, split="valid_unseen"):
    return Path(data_dir, "json_2.1.1", split, f"{task_type}-Tiny", "trial_1", "game.tw-pddl")


def write_games(directory, rules=None, splits=("valid_seen", "valid_unseen")):
    """Write the six games into each split under `directory`, and return it."""
    domain, grammar = rules or load_official_rules() or pytest.skip("needs the alfworld package or CTWM_GYM_TEST_DATA")
    for task_type, (task, goal) in TASKS.items():
        game = {"pddl_domain": domain, "grammar": grammar.replace("UNKNOWN GOAL", task), "solvable": True}
        for split in splits:
            path = get_game_path(directory, task_type, split)
            path.parent.mkdir(parents=True)
            path.write_text(json.dumps({**game, "pddl_problem": build_problem(goal)}))
            path.with_name("traj_data.json").write_text(json.dumps({"task_type": task_type}))
    return Path(directory)


def make_alfworld(data_dir, **options):
    return gym.make("CTWM-ALFWorld-v0", data_dir=data_dir, **options)


def start_game(data_dir, task_type, **options):
    env = make_alfworld(data_dir, **options)
    env.reset(options={"game": get_game_path(data_dir, task_type)})
    return env


@pytest.fixture
def tiny_games(tmp_path, monkeypatch):
    """A `data_dir` with the six games in valid_seen and valid_unseen."""
    rules = load_official_rules()
    if rules is None:
        rules = STUB_RULES
        register_stub_rules(monkeypatch.setitem)
    return write_games(tmp_path / "alfworld", rules)


def register_stub_rules(set_item):
    domain, grammar = STUB_RULES
    grammar_without_task = grammar.replace("Your task is to: UNKNOWN GOAL.", "")
    set_item(DOMAINS, hash_domain(domain), [*DOMAINS.values()][-1])
    set_item(GRAMMARS, hash_grammar(grammar_without_task), [*GRAMMARS.values()][-1])


def make_vector_env(env_id, mode, **options):
    """Two environments. Async workers are not forked, so each registers the stub rules itself."""

    def make_env():
        if multiprocessing.parent_process():
            register_stub_rules(operator.setitem)
        return gym.make(env_id, **options)

    return {"sync": gym.vector.SyncVectorEnv, "async": gym.vector.AsyncVectorEnv}[mode]([make_env] * 2)


def make_chores(data_dir, **options):
    return gym.make("CTWM-ALFWorldChores-v0", data_dir=data_dir, **options)
