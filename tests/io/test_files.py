import pytest

from ctwm_gym.experiments import Spec
from ctwm_gym.io.files import write_atomically
from ctwm_gym.wrappers import CTWMMemory
from tests.experiments.helpers import invoke_cli
from tests.policy_helpers import make_graph_world, run_walk


def test_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    target = tmp_path / "results.csv"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(target) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("results.csv", "old")]


def test_tilde_is_expanded_in_paths(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    (home / "grid.toml").write_text('memories = "ctwm"\nseeds = 1\nsteps = 5')
    assert Spec.from_toml("~/grid.toml").steps == 5
    assert invoke_cli("compare", "~/grid.toml", "--workers=1", "--csv=~/rows.csv", "--tables=~/tables") is None
    env = CTWMMemory(make_graph_world(5))
    run_walk(env)
    env.save("~/memory.json")
    env.load("~/memory.json")
    assert list(tmp_path.iterdir()) == [home]
    assert {file.name for file in home.iterdir()} == {"grid.toml", "rows.csv", "tables", "memory.json"}
