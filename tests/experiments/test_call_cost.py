"""Input cost in runs with a model."""

import pytest

from ctwm_gym.decision import Call, Role
from ctwm_gym.experiments import Execution, Spec, compare, replay, run_experiment
from ctwm_gym.input_cost import CallCostMeter
from ctwm_gym.memory.rendering import HEADER
from tests.model_server import ModelServer, make_completion, reply_with_first_action


def run_with_cached_counts(get_cached_count, directory=None):
    def reply(request):
        details = {"cached_tokens": get_cached_count(request)}
        return make_completion(
            reply_with_first_action(request), {"prompt_tokens": 100, "prompt_tokens_details": details}
        )

    with ModelServer(reply) as server:
        spec = Spec(memories="none,ctwm", seeds=1, steps=4, model="m", base_url=server.base_url, cached_price=0.25)
        return run_experiment(spec, directory, Execution(cache=False))


def get_cost_headers(run):
    return [metric.header for metric in compare(run).blocks[0].columns if "cost" in metric.name]


def test_the_cost_follows_the_cached_counts_of_the_server(tmp_path):
    run = run_with_cached_counts(lambda request: 60, tmp_path)
    assert [episode.metrics["input_cost_api"] for episode in run.episodes] == [40 + 60 * 0.25] * 2
    assert get_cost_headers(run) == ["input cost (API)"]
    assert replay(run, execution=Execution(workers=1)).equals_live


def test_the_cost_is_an_estimate_unless_every_episode_has_cached_counts():
    run = run_with_cached_counts(lambda request: 60 if HEADER in request["messages"][-1]["content"] else None)
    assert ["input_cost_api" in episode.metrics for episode in run.episodes] == [False, True]
    assert get_cost_headers(run) == ["input cost (estim.)"]
    assert all(25 < episode.metrics["input_cost_estimated"] < 100 for episode in run.episodes)


def test_the_estimate_scales_the_shared_prefix_to_the_count_of_the_server():
    meter = CallCostMeter(len, cached_price=0.1)
    for content in ("aaaabbbbbbbbb", "aaaaccccccccc"):  # With the role, 10 of 20 characters are shared.
        meter.add_call(Call(prompt_tokens=200, messages=({"role": "tools", "content": content},)))
    assert (meter.estimated_cost, meter.has_cached_counts) == (pytest.approx(200 + 110), False)


def test_cache_writes_and_calls_of_the_memory_count_but_not_those_of_a_judge():
    meter = CallCostMeter(len, cached_price=0.1)
    meter.add_call(Call(prompt_tokens=100, cached_tokens=20, cache_write_tokens=80))
    meter.add_call(Call(prompt_tokens=7, role=Role.MEMORY))
    meter.add_call(Call(prompt_tokens=1000, role=Role.JUDGE))
    meter.add_call(Call(messages=({"role": "user", "content": "Unbilled."},), error="rate limit"))
    assert (meter.reported_cost, meter.memory_cost) == (2 + 80 * 1.25 + 7, 7)
