import lzma
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.model_server import ModelServer

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path_factory):
    """Remove the user's key, server and caches from the environment."""
    for name in (
        "OPENAI_API_KEY",
        "OPENAI_BASE_URL",
        "OPENAI_API_BASE",
        "OPENAI_ORG_ID",
        "OPENAI_PROJECT_ID",
        "OPENAI_CUSTOM_HEADERS",
        "ALFWORLD_DATA",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CTWM_GYM_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """The delays, in seconds, that model clients requested. No test sleeps before a retry."""
    delays = []
    monkeypatch.setattr("ctwm_gym.llm.retry.sleep", delays.append)
    return delays


@pytest.fixture
def write_file(tmp_path):
    """A function that writes a text to a temporary file, and returns its path."""

    def write(text, suffix=".csv", encoding="utf-8"):
        path = tmp_path / f"counts{suffix}"
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("CTWM_GYM_TEST_DATA")
    if not directory:
        pytest.skip("set CTWM_GYM_TEST_DATA to the directory of real games, questions and counts")
    return Path(directory)


@pytest.fixture(scope="session")
def real_games(real_data, tmp_path_factory):
    """A directory with put/, move/ and official_traces.jsonl."""
    directory = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(real_data / "alfworld" / "games.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def real_questions(real_data, tmp_path_factory):
    """The sample of LongMemEval S."""
    path = tmp_path_factory.mktemp("longmemeval") / "longmemeval_s_sample.json"
    with lzma.open(real_data / "longmemeval" / f"{path.name}.xz") as source, path.open("wb") as target:
        shutil.copyfileobj(source, target)
    return path
