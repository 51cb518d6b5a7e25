"""The model calls of a user's own memory and agent."""

import pytest

from ctwm_gym.agents import SpendingCapError
from ctwm_gym.experiments import Cap, Execution, RunStoppedError, compare, dry_run, load_run, replay
from tests.experiments.helpers import invoke_cli, make_small_spec, run_grid
from tests.model_server import (
    HANG,
    count_usage,
    get_prompt,
    make_completion,
    make_error,
    reply_with_first_action,
)

CUSTOM_MODULE = "tests.experiments.custom_components"
STEPS, SEEDS = 6, 2
MEMORY_CALLS = (STEPS + 1) * SEEDS
IN_PROCESS = Execution(workers=1, cache=False)


@pytest.fixture
def server(server):
    server.reply = "A short note."
    return server


def get_billed_usage(server):
    return sum(sum(count_usage(request, "A short note.").values()) for request in server.requests)


def make_calling_spec(server, **changes):
    settings = {
        "memories": f"{CUSTOM_MODULE}:ModelCallingMemory,label=custom,graph",
        "agents": "random",
        "steps": STEPS,
        "seeds": SEEDS,
    }
    return make_small_spec(**settings | {"model": "m", "base_url": server.base_url} | changes)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", ["the run's model", "its own client", "an agent"])
def test_cap_is_enforced_on_billed_tokens_and_a_resume_repeats_no_request(tmp_path, server, kind, workers):
    spec, calls = {
        "the run's model": (make_calling_spec(server), MEMORY_CALLS),
        "its own client": (
            make_calling_spec(
                server,
                memories=f"{CUSTOM_MODULE}:OwnClientMemory,url={server.base_url},graph",
                model=None,
                base_url=None,
            ),
            MEMORY_CALLS,
        ),
        "an agent": (
            make_calling_spec(server, memories="graph", agents=f"{CUSTOM_MODULE}:ModelCallingAgent"),
            STEPS * SEEDS,
        ),
    }[kind]
    uninterrupted = run_grid(spec, cache=False)
    assert (len(server.requests), sum(uninterrupted.spent.charged)) == (calls, get_billed_usage(server))
    cap = get_billed_usage(server) * 3 // 4
    server.requests.clear()
    with pytest.raises(RunStoppedError, match="Raise the cap"):
        run_grid(spec, tmp_path, cap=Cap(tokens=cap), cache=False, workers=workers)
    assert 0 < get_billed_usage(server) <= cap
    assert run_grid(spec, tmp_path, cache=False, workers=workers).episodes == uninterrupted.episodes
    assert len(server.requests) == load_run(tmp_path).spent.calls == len(load_run(tmp_path).to_pandas("calls")) == calls


def test_the_memorys_tokens_are_reported_with_the_agents_and_the_total_is_tested(server):
    server.reply = reply_with_first_action
    run = run_grid(make_calling_spec(server, agents="react"), cache=False)
    (block,) = compare(run).blocks
    custom, graph = block.rows
    sizes = {True: 0, False: 0}
    for request in server.requests:
        sizes["What matters" in get_prompt(request)] += sum(
            count_usage(request, reply_with_first_action(request)).values()
        )
    decisions = STEPS * SEEDS
    assert custom.metrics["memory_call_tokens"].mean == pytest.approx(sizes[True] / decisions)
    assert graph.metrics["memory_call_tokens"].mean == 0
    assert sum(row.metrics["total_tokens"].mean for row in block.rows) == pytest.approx(sum(sizes.values()) / decisions)
    assert [metric.name for metric in block.columns[1:4]] == ["prompt_tokens_api", "memory_call_tokens", "total_tokens"]
    assert [name for name in custom.differences if "tokens" in name] == ["total_tokens"]


def test_replay_uses_recorded_replies_and_fails_unrecorded_requests(tmp_path, server):
    run = run_grid(make_calling_spec(server), tmp_path, cache=False)
    server.requests.clear()
    for baseline in ("custom", "graph"):
        repeated = replay(run, baseline=baseline, execution=IN_PROCESS)
        assert repeated.equals_live
        assert [each.metrics["memory_calls"] for each in repeated.run.select(memory="custom")] == [STEPS + 1] * SEEDS
    unrecorded = replay(run, f"{CUSTOM_MODULE}:ModelCallingMemory,label=new", execution=IN_PROCESS).run.select(
        memory="new"
    )
    assert ["a replay calls no model" in each.error for each in unrecorded] == [True] * SEEDS
    assert not server.requests


def test_a_dry_run_counts_a_memorys_calls_and_makes_none(server):
    custom, graph = dry_run(make_calling_spec(server))
    assert (custom.calls, custom.completion_tokens_most, graph.calls) == (MEMORY_CALLS, 20 * MEMORY_CALLS, 0)
    (forecast,) = dry_run(
        make_calling_spec(
            server, memories=f"{CUSTOM_MODULE}:OwnClientMemory,url={server.base_url}", model=None, base_url=None
        )
    )
    assert forecast.calls == MEMORY_CALLS
    assert not server.connections


def test_a_memorys_replies_are_cached(tmp_path, server):
    first, second = (run_grid(make_calling_spec(server), cache=tmp_path) for _ in range(2))
    assert (second.episodes, second.spent.calls, len(server.requests)) == (first.episodes, 0, MEMORY_CALLS)


def test_tokens_that_are_reported_afterwards_are_counted_and_reject_a_cap():
    spec = make_small_spec(memories=f"{CUSTOM_MODULE}:TokenReportingMemory", steps=STEPS, seeds=1)
    assert run_grid(spec).episodes[0].metrics["total_memory_tokens_api"] == 10 * (STEPS + 1)
    with pytest.raises(RunStoppedError, match="cannot be enforced"):
        run_grid(spec, cap=Cap(tokens=10**6))


def test_a_memory_that_needs_a_model_raises_without_one():
    assert "Pass --model" in invoke_cli("compare", "--memory", f"{CUSTOM_MODULE}:ModelCallingMemory", "--workers", 1)


def test_a_cap_is_enforced_where_thinking_is_billed_beyond_the_limit(tmp_path, server):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 1015}
    server.reply, server.delay = make_completion("A note.", usage), 0.02
    for _ in range(3):  # A resume restores the bound from the usage log.
        with pytest.raises(RunStoppedError) as stop:
            run_grid(make_calling_spec(server, seeds=8), tmp_path, cap=Cap(tokens=5000), cache=False)
    assert isinstance(stop.value.__cause__, SpendingCapError)
    assert 2500 < sum(stop.value.run.spent.charged) == 1015 * len(server.requests) <= 5000


def test_calls_that_time_out_count_against_the_cap(server):
    server.reply = HANG
    with pytest.raises(RunStoppedError, match="Raise the cap") as stop:
        run_grid(
            make_calling_spec(server, memories="none", agents="react,timeout=0.05"), cap=Cap(tokens=900), cache=False
        )
    assert stop.value.run.spent.estimated_completion_tokens == 256 * stop.value.run.spent.calls > 0


@pytest.mark.parametrize(("agent", "rejected_text"), [("random", "at step 3"), ("react", "#memory s")])
def test_request_error_fails_its_episode_until_a_resume(tmp_path, server, agent, rejected_text):
    def reply_selectively(request):
        is_rejected = rejected_text in request["messages"][-1]["content"]
        return make_error(400, "No, for reasons of our own.") if is_rejected else reply_with_first_action(request)

    server.reply = reply_selectively
    spec = make_calling_spec(server, memories=f"{CUSTOM_MODULE}:ModelCallingMemory,none", agents=agent)
    custom, none = compare(run_grid(spec, tmp_path, cache=False)).blocks[0].rows
    assert (custom.failed, none.episodes) == ({"request failed": SEEDS}, SEEDS)
    server.reply = reply_with_first_action
    assert run_grid(spec, tmp_path, cache=False).episodes == run_grid(spec, cache=False).episodes


def test_outage_in_an_outside_call_is_never_scored():
    with pytest.raises(RunStoppedError, match="429") as stop:
        run_grid(make_small_spec(memories=f"{CUSTOM_MODULE}:FailingCallMemory,graph", steps=STEPS))
    assert {episode.memory for episode in stop.value.run.episodes} == {"graph"}
