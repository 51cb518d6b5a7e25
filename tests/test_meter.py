import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import pytest
from msgspec.structs import replace

from ctwm_gym.agents import ContextOverflowError, ModelClient, SpendingCapError
from ctwm_gym.decision import Call, Role
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Spent
from ctwm_gym.llm.errors import NotRecordedError
from ctwm_gym.meter import (
    CallLog,
    EpisodeMeter,
    ask_model,
    enter_run,
    outside_call,
    report_tokens,
    run_model,
    use_model,
)
from tests.model_server import OVERFLOW, RATE_LIMIT, get_prompt


class CallCountMeter:
    def __init__(self, max_calls=100):
        self.max_calls, self.calls = max_calls, []

    def before_call(self, messages, max_tokens):
        if len(self.calls) >= self.max_calls:
            raise SpendingCapError("The cap is reached.")

    def after_call(self, call):
        self.calls.append(call)


@pytest.fixture
def send_prompt(server):
    """A function that sends a prompt through a new client. Each reply ends with a sequence number."""
    numbers = itertools.count()
    server.reply = lambda request: f"{get_prompt(request)} {next(numbers)}"
    return lambda text: ModelClient("m", base_url=server.base_url).ask(text)


def test_user_client_is_capped_even_if_the_error_is_suppressed(server, send_prompt):
    with EpisodeMeter(tracker=CallCountMeter(2)) as meter:
        for _ in range(5):
            with suppress(Exception):
                send_prompt("note")
    assert len(server.requests) == len(meter.pop_calls()) == 2
    with pytest.raises(SpendingCapError):
        meter.raise_recorded_error()


def test_the_agents_calls_are_marked_and_all_others_are_the_memorys(send_prompt):
    with EpisodeMeter() as meter:
        send_prompt("before")
        with CallLog(Role.AGENT) as agent:
            send_prompt("act")
        send_prompt("after")
    assert [call.role for call in meter.pop_calls()] == [Role.MEMORY, Role.AGENT, Role.MEMORY]
    assert ([call.reply for call in agent.pop_calls()], meter.pop_calls()) == (["act 1"], ())


def test_each_episode_and_each_repeat_has_its_own_cached_reply(send_prompt, tmp_path):
    def run_episode(seed):
        with EpisodeMeter(cache=tmp_path, key=(seed,)):
            return [send_prompt("x"), send_prompt("x")]

    assert [run_episode(seed) for seed in (0, 1, 0)] == [["x 0", "x 1"], ["x 2", "x 3"], ["x 0", "x 1"]]


@pytest.mark.parametrize("mode", ["live", "replay"])
def test_recorded_replies_and_failures_are_repeated_without_a_request(server, send_prompt, mode):
    def send_prompts():
        with pytest.raises(ContextOverflowError):
            send_prompt("long")
        return send_prompt("x"), send_prompt("x")

    server.script(OVERFLOW, RATE_LIMIT)
    with EpisodeMeter() as meter:
        replies = send_prompts()
    calls = meter.pop_calls()
    journal = msgspec.json.encode([replace(call, messages=()) for call in calls])
    with EpisodeMeter(
        recorded=msgspec.json.decode(journal, type=list[Call]), mode=mode, tracker=CallCountMeter(0)
    ) as meter:
        assert (send_prompts(), meter.pop_calls()) == (replies, calls)
        with pytest.raises(NotRecordedError if mode == "replay" else SpendingCapError):
            send_prompt("x")
    assert len(server.requests) == 4


def test_dry_run_opens_no_connection_and_gives_an_upper_bound(server, send_prompt, tmp_path):
    with EpisodeMeter(mode="dry", cache=tmp_path) as meter:
        assert send_prompt("two words")
        with pytest.raises(NotRecordedError), outside_call("x", max_tokens=1):
            pytest.fail("The other library was called.")
    assert ([Spent.from_call(call).charged for call in meter.pop_calls()], server.connections) == ([(2, 512)], [])


def test_a_policy_gets_the_runs_model(server):
    server.reply = "<think>Hm.</think> A note."
    client = ModelClient("m", base_url=server.base_url)
    for scope in (EpisodeMeter(model=client), use_model(client)):
        with scope:
            assert ask_model("Sum up.", system="Be short.") == "A note."
    with pytest.raises(InputError, match="needs a model"):
        ask_model("Sum up.")


def test_outside_calls_are_counted_and_blocked_by_a_cap():
    with EpisodeMeter(tracker=(tracker := CallCountMeter(2)), capped=True) as meter:
        with outside_call("two words", max_tokens=50):
            report_tokens(7, 3)
        with suppress(TimeoutError), outside_call("two words", max_tokens=50):
            raise TimeoutError
        with pytest.raises(SpendingCapError), outside_call("x", max_tokens=1):
            pytest.fail("The other library was called.")
    reported, unreported = tracker.calls
    assert (reported, Spent.from_call(unreported).charged) == (Call(7, 3, role=Role.MEMORY), (2, 50))
    assert meter.pop_calls() == (reported, unreported)


def test_a_cap_is_rejected_when_tokens_are_reported_only_afterwards():
    tracker = CallCountMeter()
    with EpisodeMeter(tracker=tracker):
        report_tokens(7, 3)
    with EpisodeMeter(tracker=tracker, capped=True), pytest.raises(SpendingCapError, match="cannot be enforced"):
        report_tokens(7, 3)
    assert len(tracker.calls) == 2


def test_a_client_stays_bound_to_its_episode_in_a_shared_pool(server):
    server.reply = get_prompt
    barrier, shared_client = threading.Barrier(3, timeout=60), ModelClient("m", base_url=server.base_url)

    def run_episode(name):
        with EpisodeMeter(model=shared_client) as meter:
            barrier.wait()
            for client in (run_model(), ModelClient("m", base_url=server.base_url)):
                shared_pool.submit(client.ask, name).result()
            barrier.wait()
        return [(call.reply, call.role) for call in meter.pop_calls()]

    with ThreadPoolExecutor(1) as shared_pool, ThreadPoolExecutor(3) as episodes:
        assert list(episodes.map(run_episode, "abc")) == [[(name, Role.MEMORY)] * 2 for name in "abc"]


def test_a_dry_run_does_not_answer_an_unrelated_thread(send_prompt):
    with EpisodeMeter(mode="dry") as meter, ThreadPoolExecutor(1) as pool:
        assert pool.submit(send_prompt, "real").result() == "real 0"
    assert meter.pop_calls() == ()


def test_a_client_of_a_finished_episode_is_rejected_until_the_run_ends(server):
    server.reply = "real"
    with ThreadPoolExecutor(1) as pool:
        with enter_run():
            with EpisodeMeter(mode="dry"):
                client = ModelClient("m", base_url=server.base_url)
            with EpisodeMeter(), pytest.raises(InputError, match="no running episode"):
                pool.submit(client.ask, "x").result()
        assert pool.submit(client.ask, "x").result() == "real"


def test_the_standard_library_is_not_patched(send_prompt):
    with EpisodeMeter():
        send_prompt("x")
    assert threading.Thread.start.__module__ == "threading"
    assert ThreadPoolExecutor.submit.__module__ == "concurrent.futures.thread"
