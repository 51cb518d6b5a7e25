"""Small grids, and the command line, for tests."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from ctwm_gym.cli import main
from ctwm_gym.experiments import Execution, Spec, run_experiment

CLI_COMMAND = [sys.executable, "-c", "from ctwm_gym.cli import main; main()"]
CUSTOM_POLICY_SOURCE = """
from ctwm_gym.memory import Policy, pack

class Latest(Policy):
    def recall(self, percept, budget):
        return pack(list(self.store.entries)[::-1][:2], budget)
"""


def make_small_spec(**changes):
    return Spec(**{"envs": "graph-world,n_states=20", "memories": "ctwm,graph", "seeds": 2, "steps": 30} | changes)


def run_grid(spec, output_directory=None, **execution):
    return run_experiment(spec, output_directory, Execution(**{"workers": 1} | execution))


def invoke_cli(*arguments):
    """Run a command in this process. Return its error message, or None on success."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["ctwm-gym", *map(str, arguments)])
        main()
    return exit_info.value.code or None


@contextmanager
def start_process(arguments, **options):
    # A background job ignores SIGINT, and its children inherit that unless it has a handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
