"""Runs with billed calls: the cache, caps, failures and resuming."""

import signal
import sys
import threading
from itertools import count

import pytest

from ctwm_gym.agents import QuotaError, ServerError, SpendingCapError
from ctwm_gym.experiments import Cap, RunStoppedError, Spent, compare, dry_run, load_run
from tests.experiments.helpers import CLI_COMMAND, make_small_spec, run_grid, start_process, wait_until
from tests.model_server import (
    HANG,
    OVERFLOW,
    QUOTA,
    RATE_LIMIT,
    ModelServer,
    count_usage,
    get_prompt,
    make_completion,
    make_error,
    reply_with_first_action,
)

CALLS = 2 * 2 * 6
FLAGS = ["--env", "graph-world,n_states=20", "--memory", "ctwm,graph", "--seeds", 2, "--steps", 6, "--model", "m"]
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)); "


@pytest.fixture(scope="module")
def uninterrupted():
    with ModelServer() as running:
        return run_grid(make_model_spec(running), cache=False).episodes


def make_model_spec(server, **changes):
    return make_small_spec(**{"steps": 6, "model": "m", "base_url": server.base_url} | changes)


def make_arguments(server, output_directory):
    return [
        "compare",
        *FLAGS,
        "--base-url",
        server.base_url,
        "--out",
        output_directory,
        "--concurrency",
        1,
        "--no-cache",
    ]


def test_api_counts_are_the_servers_and_the_cache_is_not_spending(tmp_path, server, uninterrupted):
    first = run_grid(make_model_spec(server), concurrency=1, cache=tmp_path)
    assert first.episodes == uninterrupted
    billed = sum(count_usage(request, "")["prompt_tokens"] for request in server.requests)
    assert (first.spent.calls, first.spent.prompt_tokens) == (len(server.requests), billed)
    assert "prompt_tokens_estimated" not in first.episodes[0].metrics
    repeated = run_grid(make_model_spec(server), cache=tmp_path)
    assert (repeated.episodes, repeated.spent.calls, len(server.requests)) == (uninterrupted, 0, first.spent.calls)
    assert sum(episode.metrics["calls"] for episode in repeated.episodes) == CALLS


def test_episodes_call_concurrently(server, uninterrupted):
    barrier = threading.Barrier(4, timeout=60)
    server.reply = lambda request: [barrier.wait(), reply_with_first_action(request)][1]
    assert run_grid(make_model_spec(server), concurrency=4, cache=False).episodes == uninterrupted


@pytest.mark.parametrize("cap", [Cap(tokens=1500), Cap(cost=3, price=(2000, 2000))])
def test_a_cap_is_enforced_over_threads_and_resumes(tmp_path, server, uninterrupted, cap):
    for _ in range(2):
        with pytest.raises(RunStoppedError, match="Raise the cap") as stop:
            run_grid(make_model_spec(server), tmp_path, cap=cap, cache=False)
        assert isinstance(stop.value.__cause__, SpendingCapError)
        billed = sum(sum(count_usage(each, reply_with_first_action(each)).values()) for each in server.requests)
        assert 700 < billed <= 1500
    assert run_grid(make_model_spec(server), tmp_path, cache=False).episodes == uninterrupted
    assert len(server.requests) == load_run(tmp_path).spent.calls == CALLS


def test_a_cap_is_enforced_where_the_server_counts_nothing(server):
    server.reply = lambda request: make_completion(reply_with_first_action(request))
    with pytest.raises(RunStoppedError) as stop:
        run_grid(make_model_spec(server), cap=Cap(tokens=1500))
    assert stop.value.run.spent.prompt_tokens == 0 < stop.value.run.spent.estimated_prompt_tokens <= 1500


def test_quota_error_stops_the_run_and_a_rate_limit_does_not(tmp_path, server, uninterrupted):
    server.script(RATE_LIMIT, reply_with_first_action, QUOTA)
    with pytest.raises(RunStoppedError) as stop:
        run_grid(make_model_spec(server), tmp_path, concurrency=1)
    assert isinstance(stop.value.__cause__, QuotaError)
    assert len(server.requests) == 3
    assert run_grid(make_model_spec(server), tmp_path).episodes == uninterrupted


def test_unreachable_server_stops_the_run_which_then_resumes(tmp_path, uninterrupted):
    request_numbers = count(1)
    with ModelServer(
        lambda request: reply_with_first_action(request) if next(request_numbers) <= 8 else failing.stop() or HANG
    ) as failing:
        with pytest.raises(RunStoppedError, match="1 of 4 episodes are done") as stop:
            run_grid(make_model_spec(failing), tmp_path, concurrency=1, cache=False)
        assert isinstance(stop.value.__cause__, ServerError)
        with ModelServer(port=failing.port) as server:
            assert run_grid(make_model_spec(server), tmp_path, cache=False).episodes == uninterrupted
    assert len(server.requests) == CALLS - 8


def test_an_overflow_is_shown_and_never_averaged(server):
    server.script(reply_with_first_action, OVERFLOW)
    result = run_grid(make_model_spec(server), concurrency=1)
    ctwm, graph = compare(result).blocks[0].rows
    assert (ctwm.episodes, ctwm.failed, graph.episodes) == (1, {"context overflow": 1}, 2)
    assert ctwm.metrics["steps"].mean == 6
    assert ctwm.differences["reward"].n == 1
    assert list(result.to_pandas().reward.isna()) == [True, False, False, False]


def test_no_secret_is_stored(tmp_path, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret-key")
    url = server.base_url.replace("//", "//me:very-secret-word@")
    body = {"reasoning_effort": "low", "api_key": "very-secret", "via": [{"x-pass": "Bearer very-secret-too"}]}
    spec = make_model_spec(
        server, agents=["react", {"name": "react", "base_url": url, "extra_body": body}], base_url=url, seeds=1
    )
    result = run_grid(spec, tmp_path / "run", cache=tmp_path / "cache")
    assert all(
        {name.lower(): value for name, value in each.items()}["authorization"].startswith("Basic")
        for each in server.headers
    )
    saved = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert any(body.items() <= request.items() for request in server.requests)
    assert b"Thought" in saved
    assert b'"reasoning_effort":"low"' in saved
    assert b"very-secret" not in saved + repr(compare(result)).encode()


def test_a_dry_run_calls_and_writes_nothing(tmp_path, server):
    forecasts = dry_run(make_model_spec(server), tmp_path / "run", price=(1e6, 0))
    assert not server.requests
    assert not (tmp_path / "run").exists()
    assert sum(each.calls for each in forecasts) == CALLS
    assert forecasts[0].cost == forecasts[0].prompt_tokens_estimated < forecasts[1].prompt_tokens_estimated
    run_grid(make_model_spec(server), tmp_path / "run")
    assert sum(each.calls for each in dry_run(make_model_spec(server), tmp_path / "run")) == 0


def test_kill_9_inside_an_episode_loses_only_the_call_in_flight(tmp_path, server, uninterrupted):
    server.script(*[reply_with_first_action] * 9, HANG)
    with start_process([*CLI_COMMAND, *make_arguments(server, tmp_path)]) as process:
        wait_until(lambda: len(server.requests) == 10)
        process.kill()
    assert run_grid(make_model_spec(server), tmp_path, cache=False).episodes == uninterrupted
    assert len(server.requests) == CALLS + 1


def test_ctrl_c_keeps_the_call_in_flight(tmp_path, server, uninterrupted):
    def send_interrupt(request):
        process.send_signal(signal.SIGINT)
        server.delay = 0.3
        return reply_with_first_action(request)

    server.script(*[reply_with_first_action] * 8, send_interrupt)
    with start_process([*CLI_COMMAND, *make_arguments(server, tmp_path)]) as process:
        _, output = process.communicate()
    assert process.returncode == 130
    assert output.strip() == f"Interrupted. Run the same command to resume {tmp_path}."
    server.delay = 0
    assert run_grid(make_model_spec(server), tmp_path, cache=False).episodes == uninterrupted
    assert len(server.requests) == CALLS


def test_a_full_disk_stops_the_run_which_then_resumes(tmp_path, server, uninterrupted):
    with start_process(
        [sys.executable, "-c", FULL_DISK + CLI_COMMAND[-1], *make_arguments(server, tmp_path)[:-1]]
    ) as process:
        _, output = process.communicate()
    assert process.returncode == 1
    assert "File too large" in output
    assert "Traceback" not in output
    assert 0 < len(server.requests) < CALLS
    assert run_grid(make_model_spec(server), tmp_path, concurrency=1).episodes == uninterrupted
    assert len({str(request) for request in server.requests}) == len(server.requests)


def test_by_default_a_new_run_gets_no_reply_of_an_earlier_one(tmp_path, server):
    for name in ("first", "second"):
        server.reply = lambda request, name=name: reply_with_first_action(request).replace("Take the first.", name)
        result = run_grid(make_model_spec(server), tmp_path / name)
        assert set(result.to_pandas("calls").reply.str.contains(name)) == {True}


@pytest.mark.parametrize("failure", [RATE_LIMIT, make_error(529, "Overloaded."), make_error(500, "Out of memory.")])
def test_an_outage_of_one_memorys_prompts_leaves_it_pending_and_is_never_a_score(tmp_path, server, failure):
    spec = make_model_spec(server, memories="full-history,none")
    server.reply = lambda request: (
        failure if "\n#memory" in request["messages"][-1]["content"] else reply_with_first_action(request)
    )
    with pytest.raises(RunStoppedError, match="2 of 4 episodes are done") as stop:
        run_grid(spec, tmp_path, cache=False)
    assert [(episode.memory, episode.finished) for episode in stop.value.run.episodes] == [("none", True)] * 2
    server.reply = reply_with_first_action
    assert run_grid(spec, tmp_path, cache=False).episodes == run_grid(spec, cache=False).episodes


def test_a_server_that_is_down_stops_the_run_before_every_episode_has_tried(server):
    server.reply = make_error(500, "Down.")
    with pytest.raises(RunStoppedError, match="Down"):
        run_grid(make_model_spec(server, seeds=50), concurrency=1)
    assert len(server.requests) < 50 * 4


def test_a_cap_on_cost_covers_cache_writes(server):
    def reply(request):
        usage = count_usage(request, reply_with_first_action(request))
        details = {"cache_write_tokens": usage["prompt_tokens"]}
        return make_completion(reply_with_first_action(request), usage | {"prompt_tokens_details": details})

    server.reply = reply
    with pytest.raises(RunStoppedError, match="Raise the cap"):
        run_grid(make_model_spec(server, steps=60), cap=Cap(cost=10_000, price=(1e6, 0)), cache=False)
    assert 9000 < 1.25 * sum(len(get_prompt(request).split()) for request in server.requests) <= 10_000


@pytest.mark.parametrize(("price", "expected"), [((2, 10), 1060), ((2, 10, 0.2), 1006), ((2, 10, 0.2, 4), 1036)])
def test_cached_and_written_tokens_have_their_own_prices(price, expected):
    spent = Spent(1, 100_000_000, 85_000_000, cached_tokens=30_000_000, cache_write_tokens=20_000_000)
    assert Cap(price=price).compute_cost(spent) == pytest.approx(expected)


def test_a_request_in_flight_at_a_kill_counts_against_the_cap(tmp_path, server):
    server.script(reply_with_first_action, HANG)
    with start_process([*CLI_COMMAND, *make_arguments(server, tmp_path)]) as process:
        wait_until(lambda: len(server.requests) == 2)
        process.kill()
    spent = load_run(tmp_path).spent
    assert (spent.calls, spent.estimated_completion_tokens) == (2, 256)
    assert spent.estimated_prompt_tokens >= len(get_prompt(server.requests[1]).split())
