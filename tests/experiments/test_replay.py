import pytest

from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.experiments import Execution, load_run, replay
from tests.envs.alfworld.games import tiny_games  # noqa: F401
from tests.envs.longmemeval.sample import write_questions
from tests.experiments.helpers import make_small_spec, run_grid
from tests.model_server import ModelServer

IN_PROCESS = Execution(workers=1)


@pytest.mark.parametrize("env", ["graph-world,task=goal,drift=0.1", "alfworld", "longmemeval", "FrozenLake-v1"])
def test_same_policy_equals_live(tmp_path, request, env):
    data = {"alfworld": lambda: request.getfixturevalue("tiny_games"), "longmemeval": lambda: write_questions(tmp_path)}
    live = run_grid(
        make_small_spec(envs=env, memories="ctwm,flat", seeds=1, data=data.get(env, lambda: None)()), tmp_path / "run"
    )
    for memory in ("ctwm", "flat"):
        replayed = replay(load_run(tmp_path / "run"), memory, baseline=memory, execution=IN_PROCESS)
        assert replayed.equals_live
        assert [each.metrics for each in replayed.run.episodes] == [each.metrics for each in live.select(memory=memory)]


def test_random_agents_gap_is_all_retrieval(tmp_path):
    (gap,) = replay(run_grid(make_small_spec(steps=100), tmp_path), execution=IN_PROCESS).gaps
    assert gap.path.mean == 0
    assert gap.retrieval.mean == gap.live.mean != 0


def test_reading_agents_gap_has_both_terms(tmp_path):
    live = run_grid(make_small_spec(envs="graph-world,task=goal", memories="ctwm,none", steps=200), tmp_path)
    (gap,) = replay(live, baseline="none", execution=IN_PROCESS).gaps
    assert gap.path.mean != 0 != gap.retrieval.mean
    assert gap.retrieval.mean + gap.path.mean == pytest.approx(gap.live.mean)


def test_encoding_changes_tokens_and_not_the_replayed_error(tmp_path):
    live = run_grid(make_small_spec(memories="graph", seeds=1, budget=200), tmp_path)
    plain, compact = replay(live, "graph,encoding=compact", execution=IN_PROCESS).run.episodes
    assert compact.metrics["overall_error"] == plain.metrics["overall_error"]
    assert compact.metrics["memory_tokens"] < plain.metrics["memory_tokens"]


def test_memories_keep_their_recorded_options_unless_a_budget_is_given(tmp_path):
    live = run_grid(make_small_spec(memories="graph,ctwm,tau=2,label=steep", budget=20, seeds=1), tmp_path)
    saved = replay(live, "steep,flat", execution=IN_PROCESS)
    assert [(cell.memory.label, cell.budget) for cell in saved.run.plan.cells] == [
        ("graph", 20),
        ("steep", 20),
        ("flat", 20),
    ]
    changed = replay(live, budget=9, execution=IN_PROCESS)
    assert [(cell.memory.label, cell.budget) for cell in changed.run.plan.cells] == [
        ("graph (recorded)", 20),
        ("graph", 9),
        ("steep", 9),
    ]
    assert ([gap.memory for gap in saved.gaps], changed.gaps) == (["steep"], [])


def test_model_metrics_are_reported_only_for_recorded_memory(tmp_path):
    with ModelServer() as server:
        live = run_grid(make_small_spec(steps=5, seeds=1, model="m", base_url=server.base_url), tmp_path)
    replayed = replay(live, execution=IN_PROCESS)
    recorded, other = replayed.run.episodes
    assert replayed.equals_live
    assert {"prompt_tokens_api", "overall_error_agent"} <= recorded.metrics.keys() - other.metrics.keys()


def test_difference_from_live_is_reported(tmp_path):
    live = run_grid(make_small_spec(seeds=1), tmp_path)
    live.episodes[1].metrics["memory_tokens"] += 1
    assert not replay(live, execution=IN_PROCESS).equals_live
    journal = live.get_journal_path(live.episodes[1])
    journal.write_bytes(journal.read_bytes().replace(b"State:", b"Place:"))
    with pytest.raises(CTWMError, match="does not repeat step 0"):
        replay(live, execution=IN_PROCESS)


def test_replay_needs_steps():
    with pytest.raises(InputError, match="has no journal"):
        replay(run_grid(make_small_spec()), execution=IN_PROCESS)
