import json

import numpy as np
import pytest
from typer.testing import CliRunner

from benchmarks.audit_samples import draw_counts
from ctwm_gym.audit import audit_tail, audit_trace, cross_check
from ctwm_gym.cli import app
from ctwm_gym.errors import InputError
from ctwm_gym.experiments import load_run
from tests.experiments import helpers

COUNTS = draw_counts("power law", 600)


def run_audit_command(*arguments):
    result = CliRunner().invoke(app, ["audit", "--resamples", "20", *map(str, arguments)], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture
def counts_file(tmp_path):
    np.savetxt(path := tmp_path / "counts.txt", COUNTS, "%d")
    return path


def test_json_output_matches_python_api(counts_file):
    output = json.loads(run_audit_command(counts_file, "--json", "--seed", 4, "--unit", "writes"))
    assert output == audit_tail(COUNTS, resamples=20, seed=4, unit="writes").to_dict()


def test_text_with_cross_check_and_plot(counts_file, tmp_path):
    lines = run_audit_command(counts_file, "--cross-check", "--plot", tmp_path / "plots" / "audit.svg").splitlines()
    assert lines[0] == f"Verdict: {audit_tail(COUNTS, resamples=20).verdict}"
    own_row, powerlaw_row = (
        next(line.split() for line in lines if line.startswith(name)) for name in ("ctwm-gym", "powerlaw")
    )
    assert own_row[1:5] == powerlaw_row[1:5]
    assert "Lorenz curve" in (tmp_path / "plots" / "audit.svg").read_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("counts", [[], [3] * 200, [1, 2, 3] * 50])
def test_cross_check_is_silent_with_too_few_values(counts, capsys):
    assert cross_check(counts) is None
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "message"), [(["--plot", "a.doc"], "must end in"), (["--cell", "x"], "run directory")]
)
def test_inapplicable_options_are_rejected(counts_file, options, message):
    with pytest.raises(InputError, match=message):
        run_audit_command(counts_file, *options)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "small"
    helpers.run_grid(helpers.make_small_spec(steps=300), directory)
    return directory


@pytest.mark.parametrize("unit", ["states", "transitions", "reads", "writes"])
def test_each_cell_of_a_run_is_audited(run_directory, unit):
    run = load_run(run_directory)
    output = json.loads(run_audit_command(run_directory, "--unit", unit, "--json"))
    assert len(output) == 2
    for cell in output:
        traces = [run.trace(episode, unit) for episode in run.select(memory=cell)]
        ids, lengths = [(n, item) for n, trace in enumerate(traces) for item in trace], list(map(len, traces))
        assert output[cell]["stability"]["core_overlap"] > 0.2  # the halves are not the two episodes
        assert output[cell] == audit_trace(ids, episode_lengths=lengths, resamples=20, unit=unit).to_dict()


def test_run_prints_table_and_cell_prints_full_audit(run_directory):
    cells = list(json.loads(run_audit_command(run_directory, "--json")))
    rows = run_audit_command(run_directory).splitlines()[1:3]
    assert all(row.startswith(cell) and " reads " in row for row, cell in zip(rows, cells, strict=True))
    assert run_audit_command(run_directory, "--cell", cells[1]).startswith("Verdict: ")
    for options in (["--cell", "nothing"], ["--plot", run_directory / "all.png"]):
        with pytest.raises(InputError, match="Choose"):
            run_audit_command(run_directory, *options)


def test_full_history_is_audited_from_counts_only(tmp_path):
    helpers.run_grid(helpers.make_small_spec(steps=300, memories="full-history"), tmp_path / "run")
    counts = [count for episode in load_run(tmp_path / "run").episodes for count in episode.counts["reads"]]
    output = json.loads(run_audit_command(tmp_path / "run", "--json"))
    assert output == {"full-history": audit_tail(counts, resamples=20, unit="reads").to_dict()}
