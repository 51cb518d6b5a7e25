"""The contents and the dependencies of an installation."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from ctwm_gym.errors import MissingExtraError, import_extra

ROOT = Path(__file__).parents[1]
TOP_DIRECTORIES = ("envs", "wrappers", "agents")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def build_distribution(builder, root, directory, version="standard"):
    return next(builder(str(root)).build(directory=str(directory), versions=[version]))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The files of a wheel that was built from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    with tarfile.open(build_distribution(SdistBuilder, ROOT, directory)) as sdist:
        sdist.extractall(directory / "source", filter="data")
    (source,) = (directory / "source").iterdir()
    with ZipFile(build_distribution(WheelBuilder, source, directory)) as built:
        return {name: built.read(name) for name in built.namelist()}


def test_wheel_contains_exactly_the_package(wheel):
    expected = {
        f"ctwm_gym/{path.relative_to(ROOT).as_posix().removeprefix('ctwm_gym/')}"
        for directory in ("ctwm_gym", *TOP_DIRECTORIES)
        for path in (ROOT / directory).rglob("*")
        if path.suffix in (".py", ".typed", ".html", ".css", ".js", ".json", ".jsonl")
    }
    assert {name for name in wheel if ".dist-info/" not in name} == expected


@pytest.fixture(scope="module")
def clone_without_links(tmp_path_factory):
    """As `git clone -c core.symlinks=false` leaves it: each link is a plain file that holds its target."""
    clone = tmp_path_factory.mktemp("clone")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    for name in ("ctwm_gym", *TOP_DIRECTORIES):
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in TOP_DIRECTORIES:
        (clone / "ctwm_gym" / name).unlink()
        (clone / "ctwm_gym" / name).write_text(f"../{name}")
    return clone


def test_an_editable_install_runs_from_a_clone_without_links(clone_without_links, tmp_path):
    with ZipFile(build_distribution(WheelBuilder, clone_without_links, tmp_path, "editable")) as editable:
        (paths,) = (editable.read(name).decode() for name in editable.namelist() if name.endswith(".pth"))
    code = "import ctwm_gym.envs.graph_world as world, ctwm_gym.cli as cli; print(world.__file__); cli.main()"
    process = subprocess.run(
        [sys.executable, "-c", code, "compare", "--seeds", "2", "--steps", "20", "--workers", "2"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths.strip()},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith(str(clone_without_links / "envs"))
    assert "ctwm" in process.stdout.partition("\n")[2]


def test_a_clone_without_links_builds_the_same_wheel(clone_without_links, wheel, tmp_path):
    with ZipFile(build_distribution(WheelBuilder, clone_without_links, tmp_path)) as built:
        assert set(built.namelist()) == set(wheel)


def test_dependencies_match_the_imports(wheel):
    modules = set()
    for node in (node for name in wheel if name.endswith(".py") for node in ast.walk(ast.parse(wheel[name]))):
        if isinstance(node, ast.Import):
            modules |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    outside = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "ctwm_gym"}
    owners = packages_distributions()
    imported = {owners[module][0].lower().replace("_", "-") for module in outside}
    assert imported == {re.match(r"[\w-]+", line)[0] for line in PROJECT["dependencies"]}


def test_every_extra_that_a_message_names_exists(wheel):
    named = {extra.decode() for text in wheel.values() for extra in re.findall(rb'import_extra\(.+?, "(\w+)"\)', text)}
    assert named == PROJECT["optional-dependencies"].keys() - {"test", "lint", "bench", "docs", "rl", "chat-examples"}


def test_a_missing_extra_names_a_command_for_this_python(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError) as raised:
        import_extra("distributed", "dask")
    command = f'"{sys.executable}" -m pip install "ctwm-gym[dask]"'
    assert str(raised.value) == f"distributed is not installed. Run `{command}` to add it."
