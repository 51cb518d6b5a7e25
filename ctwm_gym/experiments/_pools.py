"""Thread, process and Dask pools that run episodes. Each pool reports to one queue."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from ctwm_gym.errors import CTWMError, InputError, import_extra
from ctwm_gym.experiments._provenance import get_code_versions
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.registry import add_import_path

Task = Callable[[], Episode]
ResultQueue = SimpleQueue[Episode | BaseException]

_WORKER_SECONDS = 30
_CONNECT_SECONDS = 10
_ORPHAN_CHECK_SECONDS = 0.2


@contextmanager
def open_thread_pool(worker_count: int, results: ResultQueue) -> Iterator[Callable[[Task], object]]:
    """Yield a function that submits a task. On exit, wait for the billed requests in flight.

    The threads are daemons, so Ctrl-C ends that wait.
    """
    with ThreadPool(worker_count) as pool:
        try:
            yield partial(pool.apply_async, callback=results.put, error_callback=results.put)
        finally:
            pool.close()
            pool.join()


@contextmanager
def open_process_pool(tasks: Sequence[Task], worker_count: int, results: ResultQueue) -> Iterator[None]:
    """loky, unlike multiprocessing, does not run the user's script again in each worker."""
    import loky

    pool = loky.ProcessPoolExecutor(
        min(worker_count, len(tasks)), initializer=_initialize_worker, initargs=(os.getpid(),)
    )
    try:
        _submit_tasks(pool.submit, tasks, results, loky.BrokenProcessPool)
        yield
    finally:
        pool.shutdown(kill_workers=True)


@contextmanager
def open_cluster(tasks: Sequence[Task], scheduler: str, imports: set[str], results: ResultQueue) -> Iterator[None]:
    """Submit `tasks` to Dask, which reschedules those of a crashed worker."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. Start one with `dask scheduler`, and pass "
            "its address, such as tcp://127.0.0.1:8786."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError as error:
            raise InputError(
                f"The Dask scheduler at {scheduler} has had no worker for {_WORKER_SECONDS} s. "
                f"Start one with `dask worker {scheduler}`."
            ) from error
        expected_versions = get_code_versions(imports)
        checked_tasks = [partial(_run_if_versions_match, task, imports, expected_versions) for task in tasks]
        _submit_tasks(client.get_executor(pure=False).submit, checked_tasks, results, distributed.KilledWorker)
        yield


def get_core_count() -> int:
    import loky

    return int(loky.cpu_count())


def _submit_tasks(submit: Callable[..., Any], tasks: Sequence[Task], results: ResultQueue, crash_error: type) -> None:
    def put_result(future: Any) -> None:
        error = None if future.cancelled() else future.exception()
        if future.cancelled() or isinstance(error, crash_error):
            error = CTWMError("A worker died, possibly out of memory, or the cluster disconnected.")
        results.put(error or future.result())

    for task in tasks:
        submit(_run_in_worker, task, str(Path.cwd())).add_done_callback(put_result)


def _run_in_worker(task: Task, working_directory: str) -> Episode:
    add_import_path(working_directory)
    return task()


def _run_if_versions_match(task: Task, imports: set[str], expected_versions: dict[str, str]) -> Episode:
    """Dask workers have their own packages, and may have imported a module before the user edited it."""
    try:
        worker_versions = get_code_versions(imports)
    except ImportError as error:
        raise InputError(
            f"A Dask worker cannot import {error.name}. Put it in a directory that all workers share."
        ) from error
    if differing := [name for name in expected_versions if expected_versions[name] != worker_versions.get(name)]:
        raise InputError(f"A Dask worker has another version of {differing[0]}. Update and restart the workers.")
    return task()


def _initialize_worker(parent_pid: int) -> None:
    """Ignore SIGINT, which the parent process handles, and exit when the parent does."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_ORPHAN_CHECK_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_when_orphaned, daemon=True).start()
