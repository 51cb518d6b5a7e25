"""Schedule the episodes of a grid on threads, processes or a cluster."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctwm_gym.errors import CTWMError, InputError, check_count
from ctwm_gym.experiments._pools import (
    ResultQueue,
    Task,
    get_core_count,
    open_cluster,
    open_process_pool,
    open_thread_pool,
)
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.job import run_job, run_worker_job, save_result
from ctwm_gym.experiments.model_access import ModelAccess
from ctwm_gym.experiments.plan import Cell, Job, RunPlan
from ctwm_gym.experiments.planner import make_plan
from ctwm_gym.experiments.registry import make_client
from ctwm_gym.experiments.results import Run
from ctwm_gym.experiments.storage import Manifest, RunDirectory
from ctwm_gym.llm.errors import ServerError
from ctwm_gym.llm.spending import Cap, RunStoppingError, Spent, UsageTracker, read_spending
from ctwm_gym.meter import enter_run

_PROGRESS_SECONDS = 0.25
_MIN_CONSECUTIVE_FAILURES = 3


class Progress(Struct, frozen=True):
    """A run's progress, in episodes."""

    done: int
    total: int
    spent: Spent = Spent()
    stopping: bool = False
    """The run is waiting for its billed calls in flight."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a grid is run. None of this changes a result, so it may differ between resumes."""

    workers: int | None = None
    """Processes for episodes that call no model. By default, one for each core. 1 runs them in this process."""
    concurrency: int = 8
    """How many episodes that call a model run at once, in threads of this process, which holds the key and cap."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers replace the processes."""
    cache: str | os.PathLike[str] | bool = True
    """A directory of model replies that runs share. True reuses them only within the run, and False never does."""
    cap: Cap = field(default_factory=Cap)
    progress: Callable[[Progress], None] = lambda progress: None

    def __post_init__(self) -> None:
        check_count("workers", 1 if self.workers is None else self.workers, 1, 1024)
        check_count("concurrency", self.concurrency, 1, 1024)

    def cache_settings(self, run_id: str, run_path: Path | None = None) -> dict[str, Any]:
        """Return the `cache` and `cache_scope` arguments for the meters of the run at `run_path`."""
        if self.cache is True:
            return {"cache": run_path and run_path / "replies", "cache_scope": None}
        return {"cache": Path(self.cache).expanduser().absolute() if self.cache else None, "cache_scope": run_id}


class RunStoppedError(CTWMError):
    """A run ended early. `run` holds the finished episodes, and `__cause__` is the reason."""

    def __init__(self, cause: Exception, run: Run) -> None:
        message = f"{str(cause).rstrip('.')}."
        progress = f"{len(run.episodes)} of {len(run.episodes) + run.pending} episodes are done"
        if run.path:
            message += f"\n{progress}, in {run.path}. Run the command again to resume."
        elif run.spent.calls:
            message += f"\n{progress}. Next time pass --out DIRECTORY, which saves the billed replies."
        super().__init__(message)
        self.run = run


def run_experiment(spec: Spec, out: str | os.PathLike[str] | None = None, execution: Execution | None = None) -> Run:
    """Run every episode of a grid that has no result in `out`.

    Args:
        spec: The grid.
        out: The run directory. With None, nothing is stored.
        execution: Workers, the cap and the cache.

    Returns:
        The finished run.

    Raises:
        RunStoppedError: After a cap, a server outage, a full disk or the like. The same call then resumes.
    """
    return run_jobs(spec, out, execution or Execution())


@enter_run()
def run_jobs(
    spec: Spec,
    out: str | os.PathLike[str] | None,
    execution: Execution,
    measure: Callable[[Job], Episode] | None = None,
) -> Run:
    """Implement `run_experiment`. `measure` replaces the episode loop, for a study that needs only a few metrics."""
    plan = make_plan(spec)
    directory = None if out is None else RunDirectory(out)
    with ExitStack() as stack:
        agents = {cell.agent.label: cell.agent for cell in plan.cells if cell.uses_model}
        clients = {label: stack.enter_context(closing(make_client(agent))) for label, agent in agents.items()}
        model = stack.enter_context(closing(make_client(plan.model))) if plan.model else None
        if directory:
            manifest = stack.enter_context(directory.lock_run(Manifest.from_plan(plan, directory.path)))
            stored_plan, run_id, path = manifest.plan, manifest.run_id, directory.path
        else:
            temporary_path = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            stored_plan, run_id, path = plan.without_secrets(), "", Path(temporary_path)
        usage_log, cache_settings = RunDirectory(path).spending_file, execution.cache_settings(run_id, path)
        access = ModelAccess(UsageTracker(execution.cap, usage_log), cache_settings, model, clients)
        done: list[Episode] = []
        worker_tasks: list[Task] = []
        model_tasks: list[Task] = []
        for job in replace(plan, file_numbers=stored_plan.file_numbers).jobs():
            if directory and (episode := directory.load_final_episode(job)):
                done.append(episode)
            elif measure:
                worker_tasks.append(partial(save_result, measure, job, directory))
            elif _needs_model_access(job.cell, plan, execution.cap):
                model_tasks.append(partial(run_job, job, directory, plan.journal, access))
            else:
                worker_tasks.append(partial(run_worker_job, job, directory, plan.journal, usage_log, cache_settings))
        try:
            execute(plan, worker_tasks, execution, done, model_tasks, access.tracker)
        except (CTWMError, OSError) as error:
            if isinstance(error, InputError) and not done:
                raise
            raise RunStoppedError(error, Run(stored_plan, done, directory, read_spending(usage_log))) from error
        return Run(stored_plan, done, directory, read_spending(usage_log))


def execute(
    plan: RunPlan,
    worker_tasks: Sequence[Task],
    execution: Execution,
    done: list[Episode],
    model_tasks: Sequence[Task] = (),
    tracker: UsageTracker | None = None,
) -> None:
    """Run `worker_tasks` in processes and `model_tasks` in threads, and append their episodes to `done`.

    A `ServerError` leaves its episode pending, and is raised once the others have finished, or once so many
    consecutive episodes have failed that the server must be down. Any other error stops all tasks.
    """
    total = len(done) + len(worker_tasks) + len(model_tasks)
    tracker = tracker or UsageTracker(Cap())
    results = ResultQueue()
    server_errors: list[ServerError] = []
    consecutive_failures = 0

    def report_progress(stopping: bool = False) -> None:
        execution.progress(Progress(len(done), total, tracker.spent, stopping and len(done) < total))

    try:
        with ExitStack() as stack:
            local_tasks = _start_workers(stack, plan, worker_tasks, execution, results)
            if model_tasks:
                submit = stack.enter_context(open_thread_pool(execution.concurrency, results))
                stack.callback(report_progress, stopping=True)
                stack.callback(tracker.stop)
                for task in model_tasks:
                    submit(partial(copy_context().run, _run_model_task, task, tracker))
            report_progress()
            while len(done) + len(server_errors) < total:
                result = _get_next_result(local_tasks, results)
                if isinstance(result, Episode):
                    done.append(result)
                    consecutive_failures = 0
                elif isinstance(result, ServerError):
                    server_errors.append(result)
                    consecutive_failures += 1
                    if consecutive_failures >= max(execution.concurrency, _MIN_CONSECUTIVE_FAILURES):
                        break
                elif result is not None and not isinstance(result, RunStoppingError):
                    raise result
                report_progress()
    finally:
        done += [queued for _ in range(results.qsize()) if isinstance(queued := results.get(), Episode)]
    if error := tracker.write_error or next(iter(server_errors), None):
        raise error


def _needs_model_access(cell: Cell, plan: RunPlan, cap: Cap) -> bool:
    """The run's model and its cap live in this process. The user's code need not declare that it uses them."""
    return cell.uses_model or cell.declares_model or (cell.has_user_code and (plan.model is not None or cap.is_set))


def _start_workers(
    stack: ExitStack, plan: RunPlan, tasks: Sequence[Task], execution: Execution, results: ResultQueue
) -> list[Task]:
    """Submit `tasks` to a cluster or a process pool. Otherwise return them in reverse, to be run in this thread."""
    # A class in the user's script or notebook has no name that a worker could import.
    if tasks and not any(name.startswith("__main__:") for name in plan.imports()):
        if execution.scheduler:
            stack.enter_context(open_cluster(tasks, execution.scheduler, plan.imports(), results))
            return []
        if (worker_count := min(execution.workers or get_core_count(), len(tasks))) > 1:
            stack.enter_context(open_process_pool(tasks, worker_count, results))
            return []
    return list(reversed(tasks))


def _get_next_result(local_tasks: list[Task], results: ResultQueue) -> Episode | BaseException | None:
    try:
        return local_tasks.pop()() if local_tasks and results.empty() else results.get(timeout=_PROGRESS_SECONDS)
    except ServerError as error:
        return error
    except Empty:
        return None


def _run_model_task(task: Task, tracker: UsageTracker) -> Episode:
    tracker.check_running()
    try:
        return task()
    except BaseException as error:
        if not isinstance(error, ServerError):
            tracker.stop()  # Otherwise this thread would start its next episode before the error is handled.
        raise
