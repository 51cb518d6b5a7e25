"""Processes, a Dask cluster, and user-defined policies."""

import importlib
import signal
import sys

import pytest

from ctwm_gym.errors import InputError
from ctwm_gym.experiments import Cap, RunStoppedError, compare, load_run
from ctwm_gym.memory import Policy, pack
from tests.experiments.helpers import CUSTOM_POLICY_SOURCE, make_small_spec, run_grid, start_process, wait_until
from tests.model_server import ModelServer, count_usage

DASK_WORKER = [sys.executable, "-m", "distributed.cli.dask_worker", "--no-nanny", "--no-dashboard", "--nthreads=1"]
DASK_WORKER += ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--local-directory=."]
# The first process to reach step 10 dies there, as under kill -9.
FAULTY_POLICY_SOURCE = """
import os, pathlib, signal

class Crashing(Latest):
    def observe(self, action, percept):
        super().observe(action, percept)
        if self.store.step == 10:
            try:
                pathlib.Path(__file__).with_name("crash-once").unlink()
            except FileNotFoundError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

class Buggy(Latest):
    def recall(self, percept, budget):
        return 1 / 0
"""


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "custom.py").write_text(CUSTOM_POLICY_SOURCE + FAULTY_POLICY_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("custom", None)


def test_processes_give_the_same_results_and_a_crashed_one_loses_nothing(project_directory):
    spec = make_small_spec(envs="graph-world,task=goal", memories="ctwm,graph,flat,custom:Crashing")
    sequential = run_grid(spec, project_directory / "sequential")
    (project_directory / "crash-once").touch()
    with pytest.raises(RunStoppedError, match="A worker died"):
        run_grid(spec, project_directory / "run", workers=2)
    assert run_grid(spec, project_directory / "run", workers=2).episodes == sequential.episodes
    assert [file.read_bytes() for file in sorted(project_directory.glob("run/steps/*"))] == [
        file.read_bytes() for file in sorted(project_directory.glob("sequential/steps/*"))
    ]


def test_dask_finishes_with_one_worker_killed_and_rejects_stale_code(project_directory):
    distributed = pytest.importorskip("distributed")
    spec = make_small_spec(memories="ctwm,custom:Crashing", seeds=3)
    sequential = run_grid(spec)
    (project_directory / "crash-once").touch()
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        start_process([*DASK_WORKER, cluster.scheduler_address]) as first_worker,
        start_process([*DASK_WORKER, cluster.scheduler_address]) as second_worker,
    ):
        wait_until(lambda: len(cluster.scheduler.workers) == 2)
        assert (
            run_grid(spec, project_directory / "run", scheduler=cluster.scheduler_address).episodes
            == sequential.episodes
        )
        assert {first_worker.poll(), second_worker.poll()} == {None, -signal.SIGKILL}
        with ModelServer("A note.") as server, pytest.raises(RunStoppedError, match="Raise the cap"):
            model_memory = make_small_spec(
                memories=f"tests.experiments.custom_components:OwnClientMemory,url={server.base_url}"
            )
            run_grid(model_memory, scheduler=cluster.scheduler_address, cap=Cap(tokens=200), cache=False)
        assert 0 < sum(sum(count_usage(request, "A note.").values()) for request in server.requests) <= 200
        edit_module(project_directory)
        with pytest.raises(InputError, match="another version of module custom"):
            run_grid(spec, scheduler=cluster.scheduler_address)


def test_resume_rejects_an_edited_policy(project_directory):
    run_grid(make_small_spec(memories="custom:Latest"), project_directory / "run")
    edit_module(project_directory)
    with pytest.raises(InputError, match="module custom has changed"):
        run_grid(make_small_spec(memories="custom:Latest"), project_directory / "run")


@pytest.mark.parametrize("edited", ["helper.py", "deep/__init__.py", "deep/late.py"])
def test_resume_rejects_an_edit_to_an_imported_module(project_directory, edited):
    (project_directory / "deep").mkdir()
    files = {"custom.py": f"import helper{CUSTOM_POLICY_SOURCE}", "helper.py": "def later():\n    import deep\n"}
    files |= {"deep/__init__.py": "from . import late\n", "deep/late.py": "K = 1\n", "unused.py": ""}
    for name, text in files.items():
        (project_directory / name).write_text(text)
    run_grid(make_small_spec(memories="custom:Latest"), project_directory / "run")
    (project_directory / "unused.py").write_text("K = 2\n")
    run_grid(make_small_spec(memories="custom:Latest"), project_directory / "run")
    (project_directory / edited).write_text(files[edited] + "K = 2\n")
    del sys.modules["helper"]  # As in a new process.
    with pytest.raises(InputError, match=r"module (helper|deep|deep.late) has changed"):
        run_grid(make_small_spec(memories="custom:Latest"), project_directory / "run")


def test_class_in_the_main_module_runs_in_process_and_is_hashed(tmp_path, monkeypatch):
    class ScriptMemory(Policy):
        record_count = 1

        def recall(self, percept, budget):
            return pack(list(self.store.entries)[: self.record_count], budget)

    ScriptMemory.__module__, ScriptMemory.__qualname__ = "__main__", "ScriptMemory"
    monkeypatch.setattr(sys.modules["__main__"], "ScriptMemory", ScriptMemory, raising=False)
    result = run_grid(make_small_spec(memories=[ScriptMemory, "graph"]), tmp_path, workers=2)
    assert [sum(episode.counts["reads"]) for episode in result.select(memory="ScriptMemory")] == [30, 30]
    ScriptMemory.record_count = 2
    with pytest.raises(InputError, match="__main__:ScriptMemory has changed"):
        run_grid(make_small_spec(memories=[ScriptMemory, "graph"]), tmp_path)


def test_a_bug_fails_its_own_episodes_and_is_shown(project_directory):
    run_grid(make_small_spec(memories="graph,custom:Buggy"), project_directory / "run")
    graph, buggy = compare(load_run(project_directory / "run")).blocks[0].rows
    ((error, count),) = buggy.failed.items()
    assert (graph.episodes, buggy.episodes, count, buggy.metrics) == (2, 0, 2, {})
    assert error.startswith("ZeroDivisionError")
    assert "custom.py:" in error


def edit_module(directory):
    (directory / "custom.py").write_text(CUSTOM_POLICY_SOURCE.replace(":2]", ":10]") + FAULTY_POLICY_SOURCE)
    importlib.reload(sys.modules["custom"])


def test_cluster_without_workers_raises(monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("ctwm_gym.experiments._pools._WORKER_SECONDS", 0.1)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        pytest.raises(InputError, match="dask worker"),
    ):
        run_grid(make_small_spec(), scheduler=cluster.scheduler_address)
