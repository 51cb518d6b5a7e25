import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctwm_gym.errors import InputError
from ctwm_gym.memory import POLICIES, Driver, make_policy
from ctwm_gym.percept import Fact, Percept
from ctwm_gym.wrappers import CTWMMemory, GraphMemory
from tests.policy_helpers import format_transitions, make_graph_world, run_walk

V1 = Path(__file__).with_name("saved_v1")
V2 = Path(__file__).with_name("saved_v2")
names = st.sampled_from(["x", "y", "z"]) | st.text(st.characters(), max_size=4)
few = st.lists(names, max_size=2, unique=True).map(tuple)
percepts = st.builds(
    Percept,
    state=names,
    cue=names,
    entities=few,
    goal=few,
    facts=st.lists(st.builds(Fact, names, st.none() | names), max_size=2).map(tuple),
)
steps = st.lists(st.tuples(names, percepts), min_size=1, max_size=8)


@given(st.sampled_from(list(POLICIES)), steps, steps)
def test_loaded_memory_behaves_like_the_saved_one(name, before, after):
    options = {} if name in ("full-history", "sliding-window", "masking", "ctmc") else {"capacity": 4}
    saved, loaded = (Driver(make_policy(name, **options)) for _ in range(2))
    saved.start(before[0][1], seed=1)
    for step in before:
        saved.step(*step)
    with tempfile.TemporaryDirectory() as directory:
        saved.save(Path(directory, "memory.json"))
        loaded.load(Path(directory, "memory.json"))
    assert [loaded.step(*step) for step in after] == [saved.step(*step) for step in after]


@pytest.fixture
def saved(tmp_path):
    env = CTWMMemory(make_graph_world(world_seed=7))
    run_walk(env)
    env.save(tmp_path / "memory.json")
    return tmp_path / "memory.json", set(env.policy.held())


def test_a_loaded_memory_survives_seeded_resets_in_its_own_world(saved):
    path, held = saved
    env = CTWMMemory(make_graph_world(world_seed=7))
    env.load(path)
    for seed in (1, 2):
        env.reset(seed=seed)
        assert set(env.policy.held()) == held


def test_a_memory_of_another_world_is_rejected_and_not_silently_dropped(saved):
    env = CTWMMemory(make_graph_world(world_seed=8))
    env.load(saved[0])
    with pytest.raises(InputError, match="graph world 7"):
        env.reset(seed=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "corrupt"),
        (lambda text: "[" * 100_000, "corrupt"),
        (lambda text: text.replace('"format":3', '"format":4'), "Upgrade"),
        (lambda text: text.replace('"entries"', '"other"'), "Cannot load"),
    ],
)
def test_corrupt_file_is_rejected_and_the_memory_is_unchanged(saved, damage, message):
    path, _ = saved
    path.write_text(damage(path.read_text()))
    env = CTWMMemory(make_graph_world(9))
    run_walk(env)
    held = set(env.policy.held())
    with pytest.raises(InputError, match=message):
        env.load(path)
    assert set(env.policy.held()) == held


def test_another_policy_or_a_smaller_capacity_is_rejected(saved):
    with pytest.raises(InputError, match="GraphRetriever"):
        GraphMemory(make_graph_world()).load(saved[0])
    with pytest.raises(InputError, match="capacity=5"):
        CTWMMemory(make_graph_world(), capacity=5).load(saved[0])


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    path, _ = saved
    before = path.read_text()

    def write_partially(self, data):
        self.write_text("{")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space"):
        CTWMMemory(make_graph_world()).save(path)
    assert json.loads(path.read_text()) == json.loads(before)
    assert list(path.parent.iterdir()) == [path]


def test_version_1_file_loads_all_its_records():
    driver = Driver(make_policy("ctwm"))
    driver.load(V1 / "transitions.json")
    assert format_transitions(driver.policy.held()) == ["x a y", "y b x"]
    assert driver.step("a", Percept("y", "y", ("b",))).text == "\n#memory y b>x"


@pytest.mark.parametrize("name", ["ctwm", "sliding-window", "graph"])
def test_texts_of_version_1_are_shown_without_their_digests(name):
    driver = Driver(make_policy(name), budget=300)
    driver.load(V1 / f"text-{name}.json")
    assert len(driver.policy.held()) == 5
    text = driver.start(Percept("x", "What is the door code?", raw=True, digest=True), keep_memory=True).text
    assert "\nYou are in the hall. The door code is 4711." in text


def test_a_conversation_of_version_1_is_recalled():
    driver = Driver(make_policy("ctwm"))
    driver.load(V1 / "conversation.json")
    assert "user: My ferret is called Biscuit." in driver.step("next", Percept("q", "What is my ferret called?")).text


def test_version_1_migration_preserves_learned_state():
    old = json.loads((V1 / "goal.json").read_text())["state"]
    env = CTWMMemory(make_graph_world(task="goal", n_states=10, world_seed=1), tau="auto")
    env.load(V1 / "goal.json")
    new = env.policy.retriever.dump()
    assert len(env.policy.held()) == len(old["store"]["entries"]) > 0
    assert new["transition"].hits["near lead"] == old["retriever"][1]["hits"]["near cue"]
    assert new["route"].values == old["retriever"][0]["values"]
    assert env.tau == old["controller"]["tau"]
    assert run_walk(env)[-1].info["memory_shown"]


@pytest.mark.parametrize("name", ["full-history", "masking"])
def test_sliding_window_file_is_rejected_by_other_histories(name, tmp_path):
    driver = Driver(make_policy("sliding-window", window=2))
    driver.start(Percept("s0", "s0"))
    for state in ("s1", "s2", "s3"):
        driver.step("a", Percept(state, state))
    driver.save(path := tmp_path / "memory.json")
    with pytest.raises(InputError, match="SlidingWindow"):
        Driver(make_policy(name)).load(path)

    path.write_text(path.read_text().replace("SlidingWindow", "History"))  # As release 0.2 saved it.
    with pytest.raises(InputError, match="last 2 of 4 steps"):
        Driver(make_policy(name)).load(path)
    Driver(make_policy("sliding-window", window=2)).load(path)


@pytest.mark.parametrize("path", sorted(V2.glob("*-*.json")), ids=lambda path: path.stem)
def test_version_2_file_loads_all_its_records(path):
    driver = Driver(make_policy(path.stem.partition("-")[2]))
    driver.load(path)
    expected_keys = json.loads((V2 / "held.json").read_text())[path.stem]
    assert sorted(record.key for record in driver.policy.held()) == expected_keys
