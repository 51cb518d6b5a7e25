"""Run one episode, in this process or in a worker."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from ctwm_gym.decision import Call, Decision, Role
from ctwm_gym.errors import CTWMError, InputError
from ctwm_gym.experiments._collector import MetricCollector
from ctwm_gym.experiments.episode import ERROR, Episode
from ctwm_gym.experiments.journal import CallWriter, JournalWriter, read_agent_calls, read_decisions
from ctwm_gym.experiments.model_access import ModelAccess
from ctwm_gym.experiments.plan import Job
from ctwm_gym.experiments.registry import add_memory, can_skip_steps, make_agent, make_client, make_env
from ctwm_gym.experiments.storage import RunDirectory
from ctwm_gym.io.files import RUN_TOKEN
from ctwm_gym.llm.errors import RequestError, ServerError
from ctwm_gym.llm.spending import Cap, UsageTracker
from ctwm_gym.meter import EpisodeMeter


def run_job(job: Job, directory: RunDirectory | None, journal: bool, access: ModelAccess) -> Episode:
    """Run an episode, or the rest of it, and save its result. A `ServerError` leaves it pending."""
    return save_result(partial(_run_guarded, directory=directory if journal else None, access=access), job, directory)


def save_result(run: Callable[[Job], Episode], job: Job, directory: RunDirectory | None) -> Episode:
    """Return `run(job)` and save it, unless `directory` already has the final result."""
    if directory is None:
        return run(job)
    if not directory.manifest_file.exists():
        raise InputError(f"A worker cannot read {directory.path}. Choose a directory that all workers share.")
    with directory.lock_episode(job):
        episode = directory.load_final_episode(job)
        if episode is None:
            episode = run(job)
            directory.save(job, episode)
        return episode


def run_worker_job(
    job: Job, directory: RunDirectory | None, journal: bool, usage_log: Path, cache_settings: dict[str, Any]
) -> Episode:
    """Run a job that needs neither the run's model nor its cap. A client of the user's own is still recorded."""
    return run_job(job, directory, journal, ModelAccess(UsageTracker(Cap(), usage_log, resume=False), cache_settings))


@contextmanager
def open_collector(job: Job, shots: int | None) -> Iterator[MetricCollector]:
    """Create a new environment and memory, so that no result depends on the worker's earlier jobs."""
    with ExitStack() as stack, RUN_TOKEN.set(job.run_token):
        env = stack.enter_context(closing(make_env(job.cell.env)))
        memory = add_memory(env, job.cell.env, job.cell.memory, job.tokenizer)
        stack.pop_all()  # The memory wrapper closes the environment too.
    with closing(memory), closing(make_client(job.reader)) if job.reader else nullcontext() as reader:
        yield MetricCollector(memory, job, shots, reader)


def pop_other_calls(meter: EpisodeMeter) -> list[Call]:
    """Return the new calls, except the agent's, which are in its decisions."""
    meter.raise_recorded_error()
    return [call for call in meter.pop_calls() if call.role != Role.AGENT]


def _run_guarded(job: Job, directory: RunDirectory | None, access: ModelAccess) -> Episode:
    """A component's bug, or a request that would fail again, fails only this episode. Other errors propagate."""
    call_log = CallWriter(directory.get_calls_path(job)) if directory else None
    recorded = call_log.recorded if call_log else []
    if directory and not can_skip_steps(job.cell.agent):  # It acts again, and must get the same replies.
        recorded = [*recorded, *read_agent_calls(directory.get_journal_path(job))]
    with access.make_meter(job, recorded) as meter:
        try:
            return _run_episode(job, directory, access, meter, call_log)
        except (Exception, SystemExit) as error:
            meter.raise_recorded_error()  # The user's code may have caught an outage, and then failed in its own way.
            if isinstance(error, RequestError):
                return Episode.from_job(job, error.reason)
            if any(each in (error, error.__cause__, error.__context__) for each in meter.outside_errors):
                raise ServerError(f"A call inside outside_call raised {type(error).__name__}: {error}") from error
            if isinstance(error, CTWMError | OSError):
                raise
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Episode.from_job(
                job, ERROR, error=f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
            )


def _run_episode(
    job: Job, directory: RunDirectory | None, access: ModelAccess, meter: EpisodeMeter, call_log: CallWriter | None
) -> Episode:
    journal, decisions = None, iter(list[Decision]())
    with ExitStack() as stack:
        with meter.agent_log:
            client = access.agent_clients.get(job.cell.agent.label)
            agent = make_agent(job.cell.agent, client and client.bind_scope())
        collector = stack.enter_context(open_collector(job, shots=None if job.cell.uses_model else 0))
        if directory:
            path, env = directory.get_journal_path(job), collector.env
            streams = bool(collector.suite.data_files(env.unwrapped))
            journal = stack.enter_context(closing(JournalWriter(path, env.action_space, streams)))
            decisions = read_decisions(path, env.action_space)

        def record_calls(calls: list[Call]) -> None:
            collector.add_calls(calls)
            if call_log and journal:
                call_log.add(journal.length, calls)

        try:
            for step, verdict in collector.iter_steps(agent, decisions):
                if calls := pop_other_calls(meter):
                    record_calls(calls)
                if journal:
                    journal.add(step, verdict)
                if step.outcome is None:
                    access.tracker.check_running()
            record_calls(pop_other_calls(meter))
        finally:  # The billed replies of an interrupted step are kept, and its failed requests are sent again.
            record_calls([call for call in meter.pop_calls() if call.role != Role.AGENT and call.error is None])
        return collector.build_episode()
