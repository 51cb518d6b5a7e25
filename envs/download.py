"""Downloads of the official datasets. A file gets its final name only after its checksum is verified."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from zipfile import ZipFile

from platformdirs import user_data_path

from ctwm_gym.errors import CTWMError, InputError, check_choice
from ctwm_gym.io.files import get_cache_directory, hash_file

LONGMEMEVAL_FILES = {
    "s": "longmemeval_s_cleaned.json",
    "m": "longmemeval_m_cleaned.json",
    "oracle": "longmemeval_oracle.json",
}
# Each URL pins a revision or a release, so that its checksum stays valid.
_LONGMEMEVAL_REVISION = "datasets/xiaowu0162/longmemeval-cleaned/resolve/98d7416c24c778c2fee6e6f3006e7a073259d48f"
_GITHUB_FILES = "https://raw.githubusercontent.com"
_LOCOMO_FILE = "snap-research/locomo/3eb6f2c585f5e1699204e3c3bdf7adc5c28cb376/data/locomo10.json"
TAU_AIRLINE_FILE = (
    "sierra-research/tau-bench/59a200c6d575d595120f1cb70fea53cef0632f6b/historical_trajectories/gpt-4o-airline.json"
)
_TAU2_RETAIL_NAME = "gpt-4.1-2025-04-14_retail_default_gpt-4.1-2025-04-14_4trials.json"
TAU2_RETAIL_FILE = (
    f"sierra-research/tau2-bench/033bf082f48e4a3c6a1256208e93cf2ce9c3bb6f/data/tau2/results/final/{_TAU2_RETAIL_NAME}"
)
_ALFWORLD_RELEASES = "https://github.com/alfworld/alfworld/releases/download"
_ALFWORLD_ARCHIVES = ("0.2.2/json_2.1.1_json.zip", "0.2.2/json_2.1.1_pddl.zip", "0.4.0/json_2.1.2_tw-pddl.zip")
# Each checksum is the one that several unrelated public projects record for that file.
_SIZE_AND_SHA256 = {
    "longmemeval_s_cleaned.json": (277_383_467, "d6f21ea9d60a0d56f34a05b609c79c88a451d2ae03597821ea3d5a9678c3a442"),
    "longmemeval_m_cleaned.json": (2_737_100_077, "9d79e5524794a2e6900a3aa9cb7d9152c5a3e8319c9a87c25494ba1eacee495f"),
    "longmemeval_oracle.json": (15_388_478, "821a2034d219ab45846873dd14c14f12cfe7776e73527a483f9dac095d38620c"),
    "locomo10.json": (2_805_274, "79fa87e90f04081343b8c8debecb80a9a6842b76a7aa537dc9fdf651ea698ff4"),
    "json_2.1.1_json.zip": (72_018_818, "25171f16e20ad7b048c47275c45b0babf3aa1cbab29cec97387922350a9844bc"),
    "json_2.1.1_pddl.zip": (34_881_784, "913942ebed06659ea0da2f8122512d98bc6add30d84961ca803132d8fbcad585"),
    "json_2.1.2_tw-pddl.zip": (36_493_542, "eea90499df27b9cb3147d1d1927264146d38194b575e25f70a82875545742dcb"),
    "gpt-4o-airline.json": (4_114_038, "e9e6c0297660c537f83d4fd9c476ce7a9a86ecd2784874b7bfc13be598e37bfa"),
    _TAU2_RETAIL_NAME: (22_044_059, "5fc5b96ada0fe46a463eaed98d1bfed9947fe073bac052290162dae18d71394e"),
}
_MAX_ATTEMPTS = 5  # With exponential backoff from 1 s, this covers a 15 s outage.


def get_longmemeval_directory() -> Path:
    """Return `$LONGMEMEVAL_DATA` if it is set, otherwise a subdirectory of the user's data directory."""
    return _get_data_directory("LONGMEMEVAL_DATA", "longmemeval")


def get_locomo_directory() -> Path:
    """Return `$LOCOMO_DATA` if it is set, otherwise a subdirectory of the user's data directory."""
    return _get_data_directory("LOCOMO_DATA", "locomo")


def get_logs_directory() -> Path:
    """Return `$CTWM_GYM_LOGS_DATA` if it is set, otherwise a subdirectory of the user's data directory."""
    return _get_data_directory("CTWM_GYM_LOGS_DATA", "logs")


def download_longmemeval(
    size: str = "s", directory: Path | None = None, *, mirror: str | None = None, force: bool = False
) -> Path:
    """Download one file from the Hugging Face Hub or from `mirror`. An existing file is kept unless `force` is set."""
    from huggingface_hub.constants import ENDPOINT

    name = LONGMEMEVAL_FILES[check_choice("size", size.lower(), LONGMEMEVAL_FILES)]
    url = f"{_validate_mirror(mirror or ENDPOINT)}/{_LONGMEMEVAL_REVISION}/{name}"
    return _download_file(url, directory or get_longmemeval_directory(), force)


def download_locomo(directory: Path | None = None, *, mirror: str | None = None, force: bool = False) -> Path:
    """Download the file from GitHub or from `mirror`. An existing file is kept unless `force` is set."""
    return download_github_file(_LOCOMO_FILE, directory or get_locomo_directory(), mirror, force)


def download_github_file(path: str, directory: Path, mirror: str | None, force: bool) -> Path:
    """Download the file at `path`, "owner/repository/commit/...", which must have a checksum in this module."""
    return _download_file(f"{_validate_mirror(mirror or _GITHUB_FILES)}/{path}", directory, force)


def download_alfworld(directory: Path, *, mirror: str | None = None, force: bool = False) -> Path:
    """Download and extract ALFWorld's text games into `directory`. Existing files are kept unless `force` is set."""
    releases, downloads = _validate_mirror(mirror or _ALFWORLD_RELEASES), directory / ".downloads"
    archives = [_download_file(f"{releases}/{archive}", downloads, force=False) for archive in _ALFWORLD_ARCHIVES]
    with tempfile.TemporaryDirectory(dir=downloads) as unpacked:
        for archive in archives:
            with ZipFile(archive) as files:
                files.extractall(unpacked)
        _merge_directory(Path(unpacked), directory, force)
    shutil.rmtree(downloads)
    return directory


def _get_data_directory(variable: str, name: str) -> Path:
    return Path(os.environ.get(variable) or user_data_path("ctwm-gym") / name).expanduser()


def _validate_mirror(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/")
    raise InputError("mirror must be an http:// or https:// URL, such as http://127.0.0.1:8000.")


def _download_file(url: str, directory: Path, force: bool) -> Path:
    """Download `url` into `directory` and verify its checksum. An interrupted download is resumed."""
    from filelock import FileLock

    name = url.rpartition("/")[2]
    size, sha256 = _SIZE_AND_SHA256[name]
    target, partial_path = directory / name, directory / f".{name}.partial"
    if target.exists() and not force:
        return target
    directory.mkdir(parents=True, exist_ok=True)
    with FileLock(get_cache_directory("downloads") / f"{name}.lock"):  # Two writers would append to the same file.
        try:
            _resume_download(url, partial_path, size)
        except Exception as error:  # huggingface_hub propagates its HTTP client's exceptions.
            raise CTWMError(
                f"Cannot download {name}: {error}\nCheck the connection and the free disk space, then retry. "
                "The download will resume."
            ) from error
        if (actual_sha256 := hash_file(partial_path)) != sha256:
            partial_path.unlink()
            raise CTWMError(
                f"The download of {name} is not the official file: its SHA-256 is {actual_sha256}, not {sha256}. "
                "It was deleted. Retry, or use another mirror."
            )
        partial_path.replace(target)
    return target


def _resume_download(url: str, partial_path: Path, size: int) -> None:
    """Append the missing bytes to `partial_path`. `http_get` resumes after a lost connection and sends no token."""
    import tenacity
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.file_download import http_get

    for attempt in tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda error: isinstance(error, HfHubHTTPError) and error.response.is_server_error
        ),
        stop=tenacity.stop_after_attempt(_MAX_ATTEMPTS),
        wait=tenacity.wait_exponential(),
        reraise=True,
    ):
        with attempt, partial_path.open("ab") as file:
            if file.tell() < size:
                http_get(url, file, resume_size=file.tell(), displayed_filename=url.rpartition("/")[2])


def _merge_directory(source: Path, target: Path, force: bool) -> None:
    """Move the contents of `source` into `target`. A new subdirectory is moved in one atomic rename."""
    for path in source.iterdir():
        destination = target / path.name
        if path.is_dir() and destination.is_dir():
            _merge_directory(path, destination, force)
        elif force or not destination.exists():
            shutil.move(path, destination)
