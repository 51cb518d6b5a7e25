import copy
import inspect
import pickle
import re
from collections import Counter

import gymnasium as gym
import networkx as nx
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from scipy.stats import spearmanr

from ctwm_gym.envs.graph_world import FAMILIES, GraphWorldEnv
from ctwm_gym.errors import InputError
from ctwm_gym.wrappers import CTWMMemory
from tests.policy_helpers import make_graph_world, run_walk


def list_arcs(env):
    groups = env.unwrapped.world.groups
    return nx.DiGraph((state, to) for state, custom in enumerate(groups) for group in custom.values() for to in group)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("n_states", [10, 11, 100])
def test_every_family_is_connected_and_undirected(family, n_states):
    env = make_graph_world(family=family, n_states=n_states)
    for seed in range(5):
        env.reset(seed=seed)
        graph = list_arcs(env)
        assert len(graph) == n_states
        assert nx.is_strongly_connected(graph)
        assert nx.overall_reciprocity(graph) == 1


def test_large_modular_world_keeps_the_mean_degree():
    for n_states in (1000, 2500):
        env = make_graph_world(family="modular", n_states=n_states)
        env.reset(seed=0)
        assert list_arcs(env).number_of_edges() / n_states == pytest.approx(38, rel=0.03)


def test_payloads_have_the_stated_sizes():
    for step in run_walk(make_graph_world()):
        lines = dict(line.split(": ") for line in step.observation.split("\n"))
        assert 3 <= len(set(lines["Entities"].split())) <= 8
        assert 2 <= len(set(lines["Relations"].split(", "))) <= 6
        assert 1 <= len(set(lines["Constraints"].split(", "))) <= 4
        assert 1 <= len(step.info["admissible_actions"]) <= 3


def test_symmetric_states_differ_only_in_their_id():
    steps = run_walk(make_graph_world(family="symmetric"))
    assert len({tuple(step.observation.split("\n")[1:4]) for step in steps}) == 1
    assert {step.info["admissible_actions"] for step in steps} == {("a0", "a1", "a2")}


def test_no_observation_names_another_state_and_ids_hide_degree():
    env = make_graph_world(n_states=1000)
    for step in run_walk(env):
        assert re.findall(r"\bs\d+", step.observation) == [step.info["state"]]
    degrees = list_arcs(env).out_degree
    assert abs(spearmanr(range(1000), [degrees[state] for state in range(1000)]).statistic) < 0.1


@pytest.mark.parametrize("drift", [0, 0.5])
def test_lead_describes_a_successor(drift):
    env = make_graph_world(drift=drift)
    _, info = env.reset(seed=0)
    world = env.unwrapped.world
    for _ in range(200):
        groups = world.groups[int(info["state"][1:])]
        for action, lead in info["percept"].leads:
            assert any(set(lead) <= set(world.payloads.entities[to]) for to in groups[action])
        info = env.step(info["admissible_actions"][-1])[-1]


@pytest.mark.parametrize(
    ("dynamics", "expected"),
    [("uniform", [1 / 3] * 3), ("skewed", [6 / 11, 3 / 11, 2 / 11]), ("deterministic", [1, 0, 0])],
)
def test_dynamics(dynamics, expected):
    env = make_graph_world(dynamics=dynamics)
    env.reset(seed=0)
    draws = Counter(env.unwrapped.world.sample_successor([0, 1, 2], n / 3300) for n in range(3300))
    assert [draws[state] / 3300 for state in range(3)] == pytest.approx(expected, abs=0.001)


def test_drift_preserves_degrees_and_connectivity():
    env = make_graph_world(family="exponential_degree", drift=0.5)
    env.reset(seed=0)
    before = list_arcs(env)
    run_walk(env)
    after = list_arcs(env)
    assert len(set(after.edges) - set(before.edges)) > 100
    assert dict(after.degree) == dict(before.degree)
    assert nx.is_strongly_connected(after)
    env.reset(seed=0)
    assert set(list_arcs(env).edges) == set(before.edges)


@pytest.mark.parametrize("kind", [nx.Graph, nx.DiGraph])
def test_drift_keeps_a_cycle_connected(kind):
    env = make_graph_world(graph=nx.cycle_graph(12, kind), drift=1)
    env.reset(seed=0)
    for _ in range(30):
        env.step("a0")
        assert nx.is_strongly_connected(list_arcs(env))


def test_drift_preserves_directed_reachability():
    for seed in range(10):
        env = make_graph_world(graph=nx.gnm_random_graph(12, 24, seed, directed=True), drift=1)
        env.reset(seed=seed)
        reachable = set(nx.transitive_closure(list_arcs(env), reflexive=None).edges)
        for _ in range(10):
            env.step("a0")
        assert reachable <= set(nx.transitive_closure(list_arcs(env), reflexive=None).edges)


def test_seeds_determine_world_and_trajectory():
    def world(env, seed):
        env.reset(seed=seed)
        return copy.deepcopy(env.unwrapped.world.groups)

    env, pinned = make_graph_world(), make_graph_world(world_seed=5)
    assert world(env, 1) == world(env, None) == world(make_graph_world(), 1) != world(env, 2)
    assert world(pinned, 1) == world(pinned, 2)
    assert [step.observation for step in run_walk(pinned, 1)] != [step.observation for step in run_walk(pinned, 2)]


def test_explore_rewards_each_transition_once():
    steps = run_walk(make_graph_world(n_states=10))
    distinct = {(step.info["state"], step.decision.action, step.next_info["state"]) for step in steps}
    assert sum(step.reward for step in steps) == len(distinct) < len(steps)


def test_goal_reward_and_skewed_goal_frequency():
    steps = run_walk(make_graph_world(3000, task="goal", n_states=10))
    for step in steps:
        assert step.reward == (step.info["percept"].goal[0] in step.next_info["percept"].entities)
    goal_counts = Counter(step.info["percept"].goal for step in steps if step.reward)
    assert max(goal_counts.values()) > 5 * goal_counts.total() / len(goal_counts)


def test_unknown_action_is_a_no_op():
    env = make_graph_world()
    _, before = env.reset(seed=0)
    observation, reward, *_, after = env.step("fly")
    assert (observation.split("\n")[0], reward, after["state"]) == ("Nothing happens.", 0, before["state"])


def test_custom_graph_transitions_and_terminal_state():
    env = make_graph_world(graph=nx.DiGraph([("a", "b"), ("b", "c")]))
    nodes = [env.unwrapped.node_of(step.next_info["state"]) for step in run_walk(env)]
    assert nodes in (["b", "c"], ["c"])


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n2 3\n3 10\n",
        "\ufeffSource;Target\r\n1;2\r\n\r\n2;3\r\n3;10\r\n",
        "My graph\nweight,to,from\n0.5,2,1\n1,3,2\n1,10,3\n",
        "# edges\nleft\tright\n3\t10\n1\t2\n2\t3",
        "a,b\n1,2.0\n2,3.0\n3,1.0E+01\n",
        "1 2 {}\n2 3 {'weight': 2}\n3 10 {}\n",
    ],
)
def test_edge_list_format_does_not_change_the_world(tmp_path, text):
    path = tmp_path / "edges.txt"
    path.write_bytes(text.encode())
    from_file = run_walk(make_graph_world(20, graph=path, directed=True))
    from_graph = run_walk(make_graph_world(20, graph=nx.DiGraph([(1, 2), (2, 3), (3, 10)])))
    assert [step.observation for step in from_file] == [step.observation for step in from_graph]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "tree"}, "scale_free"),
        ({"n_states": 9}, "from 10 to 100,000"),
        ({"n_states": 10**9}, "from 10 to 100,000"),
        ({"drift": 2}, "from 0 to 1"),
        ({"task": "win"}, "explore, goal"),
        ({"graph": nx.empty_graph(3)}, "at least 1 edge"),
        ({"directed": True}, "DiGraph"),
    ],
)
def test_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        make_graph_world(**options)


@pytest.mark.parametrize("options", [{}, {"task": "goal", "drift": 0.5, "dynamics": "skewed"}])
def test_gymnasium_contracts(options):
    env = make_graph_world(render_mode="ansi", **options)
    check_env(env.unwrapped)
    observation, _ = env.reset(seed=3)
    assert env.render() == observation
    assert gym.make(EnvSpec.from_json(env.spec.to_json())).reset(seed=3)[0] == observation
    duplicate = pickle.loads(pickle.dumps(env))
    assert [duplicate.step("a0")[0] for _ in range(9)] == [env.step("a0")[0] for _ in range(9)]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_vector_env_preserves_text_across_autoresets(mode):
    vector = gym.make_vec("CTWM-GraphWorld-v0", 2, mode, wrappers=[CTWMMemory], max_episode_steps=5)
    single = CTWMMemory(make_graph_world(5))
    texts = [vector.reset(seed=[0, 1])[0][1]] + [vector.step(("a0", "a0"))[0][1] for _ in range(7)]
    vector.close()
    expected = [single.reset(seed=1)[0]] + [single.step("a0")[0] for _ in range(5)]
    assert texts == [*expected, single.reset()[0], single.step("a0")[0]]


@pytest.mark.parametrize("options", [{"family": "modular"}, {"n_states": 50}])
def test_generator_options_are_rejected_with_a_custom_graph(options):
    with pytest.raises(InputError, match="Omit them"):
        gym.make("CTWM-GraphWorld-v0", graph=nx.path_graph(4), **options)


def test_constructor_signature_is_inspectable():
    assert "graph" in inspect.signature(GraphWorldEnv).parameters
