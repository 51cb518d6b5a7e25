import sys

import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Spec
from ctwm_gym.experiments.components import parse_components
from ctwm_gym.experiments.config import parse_seeds
from ctwm_gym.experiments.planner import make_plan
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.helpers import make_small_spec
from tests.model_server import get_refusing_url

TOML = 'envs = ["graph-world,n_states=20"]\nseeds = 2\nsteps = 30\nmemories = ["ctwm", "graph"]\n'


def test_an_option_belongs_to_the_name_before_it():
    components = parse_components(
        "memory", ['a, tau=.5,on=True,b,ids=["x","y"],at=/my data/x=1,label=B', "c,n=3a,to=none"]
    )
    assert [(component.name, component.options, component.label) for component in components] == [
        ("a", {"tau": 0.5, "on": True}, "a,tau=0.5,on=true"),
        ("b", {"ids": ["x", "y"], "at": "/my data/x=1"}, "B"),
        ("c", {"n": "3a", "to": None}, "c,n=3a,to=null"),
    ]


def test_no_option_keeps_a_key_or_a_login():
    options = {"store": "redis://me:hush1@db:6379/0", "config": {"headers": {"Authorization": "hush2"}}, "k": 3}
    (component,) = parse_components(
        "memory", {"name": "mine:Own", "password": "hush", "llm_key": "hush-4", "sort_key": "age"} | options
    )
    assert "hush" not in repr(component.without_secrets())
    assert [component.without_secrets().options[key] for key in ("store", "sort_key", "k")] == [
        "redis://db:6379/0",
        "age",
        3,
    ]
    assert {key: component.options[key] for key in options} == options


@pytest.mark.parametrize(
    ("value", "seeds"), [(3, [0, 1, 2]), ("2", [0, 1]), ("7,3", [7, 3]), ("5-5", [5]), ("1-2,9", [1, 2, 9]), ([4], [4])]
)
def test_seeds(value, seeds):
    assert parse_seeds(value) == seeds


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"seeds": "0"}, "seeds must be"),
        ({"seeds": "3-1"}, "a range"),
        ({"seeds": "0-99999999999"}, "1,000,000"),
        ({"seeds": [1, 1]}, "non-empty and unique"),
        ({"seeds": 2.5}, "must be an integer"),
        ({"steps": 0}, "steps must be"),
        ({"budget": -1}, "budget must be"),
        ({"budget": "2,000"}, "a list of integers"),
        ({"trials": 0}, "trials must be"),
        ({"memories": "ctwm,state_fn=builtins:len,graph"}, "Move it to the environment"),
        ({"episodes": 3}, "Set seeds"),
        ({"memories": "ctwm,ctwm"}, "listed twice"),
        ({"memories": "tau=2"}, "must follow a name"),
        ({"memories": "ctvm"}, "Choose from ctwm"),
        ({"memories": "ctwm,speed=2"}, "speed"),
        ({"memories": "ctwm,tau=NaN"}, "finite"),
        ({"memories": {"name": "ctwm", "retriever": len}}, "module:name"),
        ({"memories": []}, "at least one memory"),
        ({"envs": "graph-world,family=ring"}, "Unknown family"),
        ({"envs": "graph-world,size=3"}, "size"),
        ({"envs": "Nowhere-v0"}, "Choose from graph-world"),
        ({"envs": "FrozenLake-v1", "data": "x"}, "data requires"),
        ({"agents": "clever"}, "Unknown agent"),
        ({"agents": "react"}, "needs a model"),
        ({"base_url": get_refusing_url()}, "base_url requires a model"),
        ({"agents": "react,api_key=secret", "model": "m", "base_url": get_refusing_url()}, "OPENAI_API_KEY"),
        ({"agents": "react,shot=1", "model": "m", "base_url": get_refusing_url()}, "shot"),
    ],
)
def test_invalid_spec_error_names_its_cause(changes, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_plan(make_small_spec(**changes))


def test_defaults_are_resolved_for_each_environment(tmp_path):
    envs = ["graph-world,task=goal", "longmemeval", "CliffWalking-v1"]
    plan = make_plan(Spec(envs=envs, memories="ctwm,graph,full-history", data=write_questions(tmp_path)))
    assert [(cell.agent.name, cell.env.options.get("max_episode_steps")) for cell in plan.cells[::3]] == [
        ("goal-seeker", 2000),
        ("ctwm_gym.envs.conversation:Listener", None),
        ("random", 2000),
    ]
    assert [cell.budget for cell in plan.cells[:3]] == [32, 64, None]
    assert [len(cases) for cases in plan.cases.values()] == [10, 7, 10]
    assert len({case.reset_seed for case in plan.cases["longmemeval"]}) == 7


def test_one_budget_goes_to_every_memory_without_its_own():
    plan = make_plan(make_small_spec(memories="graph,full-history,ctwm,budget=9", budget=20))
    assert [cell.budget for cell in plan.cells] == [20, 20, 9]


@pytest.mark.parametrize(
    "content",
    [
        TOML.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace("= 30", '= "30"').encode(),
        TOML.replace("envs", "Env").replace("memories", "MEMORY").encode(),
        TOML.replace(
            'memories = ["ctwm", "graph"]', '[[memories]]\nname = "ctwm"\n[[memories]]\nname = "graph"'
        ).encode(),
    ],
)
def test_toml_gives_the_same_plan_as_python(tmp_path, content):
    (tmp_path / "grid.toml").write_bytes(content)
    assert make_plan(Spec.from_toml(tmp_path / "grid.toml")) == make_plan(make_small_spec())


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("My grid\nseeds = 2", "line 1"),
        ("seed = 2", "Choose from envs"),
        ("", "sets nothing"),
        ("env = 'a'\nenvs = 'b'", "twice"),
        ("model = 4", "must be a string"),
        ("seeds = " + "[" * sys.getrecursionlimit(), "nesting limit"),
        ("#" * 2**21, "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_toml_error_names_its_cause(tmp_path, text, expected_message):
    (tmp_path / "grid.toml").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        Spec.from_toml(tmp_path / "grid.toml")


def test_paths_in_toml_are_relative_to_the_file(tmp_path):
    (tmp_path / "edges.txt").write_text("a b\nb c\n")
    for text in ('data = "edges.txt"', 'env = "graph-world,graph=edges.txt"'):
        (tmp_path / "grid.toml").write_text(text)
        assert make_plan(Spec.from_toml(tmp_path / "grid.toml")).data_files == (str(tmp_path / "edges.txt"),)
