"""The run directory: its layout, its locks and the checks on resuming."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from msgspec.structs import replace

from ctwm_gym.errors import InputError
from ctwm_gym.experiments._migrations import migrate_format_1
from ctwm_gym.experiments._provenance import (
    RESULT_DEPENDENCIES,
    get_package_versions,
    hash_named_paths,
    hash_user_code,
    iter_strings,
)
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.plan import Job, RunPlan
from ctwm_gym.io import stored
from ctwm_gym.io.files import hash_file
from ctwm_gym.llm.spending import read_spending
from ctwm_gym.needs import mark_outdated
from ctwm_gym.step import Outcome

FORMAT = 3
"""Format 3 adds excerpts by reference to the journal, so format 2 needs no migration."""


class Manifest(stored.Versioned, frozen=True):
    """run.json. It holds no key or login."""

    plan: RunPlan
    versions: dict[str, str]
    hashes: dict[str, str]
    """SHA-256 of the data files, the paths that options name, and the user's modules that the run imports."""
    run_id: str = ""
    """Release 0.2 put this in the keys of the run's cached replies."""

    @classmethod
    def from_plan(cls, plan: RunPlan, output_directory: Path | None = None) -> Manifest:
        hashes = {file: hash_file(file) for file in plan.data_files} | hash_user_code(plan.imports())
        hashes |= hash_named_paths(plan.input_paths, output_directory)
        return cls(FORMAT, plan.without_secrets(), get_package_versions(), hashes)


class RunDirectory:
    """run.json, spending.jsonl, and for each episode episodes/N.json, steps/N.jsonl and calls/N.jsonl."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest_file = self.path / "run.json"
        self.spending_file = self.path / "spending.jsonl"

    def get_journal_path(self, job: Job) -> Path:
        return self.path / "steps" / f"{job.file_number:06}.jsonl"

    def get_calls_path(self, job: Job) -> Path:
        return self.path / "calls" / f"{job.file_number:06}.jsonl"

    def manifest(self) -> Manifest:
        if not self.manifest_file.is_file():
            raise InputError(
                f"{self.path} is not a run directory: it has no run.json. Create one with ctwm-gym compare --out PATH."
            )
        manifest = stored.read_versioned(self.manifest_file, Manifest, FORMAT, {1: migrate_format_1})
        for label, suite in manifest.plan.suites.items():
            manifest.plan.suites[label] = replace(suite, metrics=tuple(map(mark_outdated, suite.metrics)))
        return manifest

    def episodes(self, jobs: Iterable[Job]) -> list[Episode]:
        """Load the saved results of `jobs`."""
        files = ((job, self._get_episode_path(job)) for job in jobs)
        return [
            replace(stored.read_json(file, Episode), index=job.index, memory=job.cell.memory.label)
            for job, file in files
            if file.exists()
        ]

    def load_final_episode(self, job: Job) -> Episode | None:
        """Load a job's result, or return None if it has none or is to be retried after an error."""
        for episode in self.episodes([job]):
            if episode.finished or episode.outcome == Outcome.NO_ACTION:
                return episode
        return None

    def save(self, job: Job, episode: Episode) -> None:
        stored.write_json(self._get_episode_path(job), episode)

    def has_progress(self) -> bool:
        """Return whether a step, result or cost is stored. If not, a different spec may use the directory."""
        if not self.manifest_file.exists():
            return False
        self.manifest()  # Another program's run.json, or a newer one, is refused and never replaced.
        return (
            any(self.path.glob("episodes/*.json"))
            or any(file.stat().st_size for file in self.path.glob("steps/*.jsonl"))
            or any(read_spending(self.spending_file).charged)
        )

    @contextmanager
    def lock_run(self, manifest: Manifest) -> Iterator[Manifest]:
        """Lock the directory, then write and yield the merged manifest."""
        if any(self.path.glob("[!.]*")) and not self.manifest_file.exists():
            raise InputError(f"Output directory {self.path} is not empty and has no run.json. Choose another.")
        (self.path / ".locks").mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".locks" / "run").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another command is running in {self.path}. Wait for it, or stop it.") from None
        with lock:
            manifest = self.merge_manifest(manifest)
            stored.write_json(self.manifest_file, manifest)
            if manifest.plan.journal:
                (self.path / "steps").mkdir(exist_ok=True)
            yield manifest

    @contextmanager
    def lock_episode(self, job: Job) -> Iterator[None]:
        """Lock the files of `job`, since a worker may outlive its command, and Dask may start a task twice."""
        file = self.path / ".locks" / str(job.file_number)
        with FileLock(file):
            yield
        with suppress(OSError):  # The next lock holder finds the saved result.
            file.unlink()

    def merge_manifest(self, new: Manifest) -> Manifest:
        """Return `new` with the existing file numbers. It may add episodes, but not change or remove any."""
        if not self.has_progress():
            return new
        old = self.manifest()
        old = replace(old, plan=_relabel_for_sweep(old.plan, new.plan))
        if change := next(_iter_changes(old, new), None):
            raise InputError(
                f"{self.path} contains a different experiment: {change}. A resume may add seeds, episodes, memories, "
                "agents and environments, but change nothing else. Choose a new directory."
            )
        existing_numbers = {job.key: job.file_number for job in old.plan.jobs()}
        unused_numbers = count(len(existing_numbers))
        numbers = tuple(
            existing_numbers[job.key] if job.key in existing_numbers else next(unused_numbers)
            for job in new.plan.jobs()
        )
        in_order = numbers == tuple(range(len(numbers)))
        # A path that did not exist when its option was first used is a component's output, and may change.
        options = [each.options for cell in old.plan.cells for each in (cell.env, cell.memory, cell.agent)]
        outputs = set(iter_strings(options)) - old.hashes.keys()
        hashes = {name: digest for name, digest in new.hashes.items() if name not in outputs}
        plan = replace(new.plan, file_numbers=() if in_order else numbers)
        return replace(new, plan=plan, hashes=hashes, run_id=old.run_id)

    def _get_episode_path(self, job: Job) -> Path:
        return self.path / "episodes" / f"{job.file_number:06}.json"


def _relabel_for_sweep(old: RunPlan, new: RunPlan) -> RunPlan:
    """Give a memory that ran at one budget its label in the sweep of `new`, such as "ctwm@64" for "ctwm"."""
    swept = {(cell.env.label, cell.swept, cell.budget): cell.memory.label for cell in new.cells if cell.swept}
    cells = []
    for cell in old.cells:
        if cell.swept is None and (label := swept.get((cell.env.label, cell.memory.label, cell.budget))):
            cell = replace(cell, memory=replace(cell.memory.with_defaults(budget=cell.budget), label=label))
        cells.append(cell)
    return replace(old, cells=tuple(cells))


def _iter_changes(old: Manifest, new: Manifest) -> Iterator[str]:
    before, after = _collect_settings(old), _collect_settings(new)
    for owner, settings in before.items():
        if owner not in after:
            yield f"it has {owner}, which is now omitted"
            continue
        for name in settings | after[owner]:
            old_value, new_value = settings.get(name, "not set"), after[owner].get(name, "not set")
            if old_value != new_value:
                yield f"{name} of {owner} was {old_value}, and is now {new_value}"
    if {job.key for job in old.plan.jobs()} - {job.key for job in new.plan.jobs()}:
        yield "some of its seeds, games or questions are now omitted"
    yield from (f"{name} has changed" for name in old.hashes if old.hashes[name] != new.hashes.get(name))


def _collect_settings(manifest: Manifest) -> dict[str, dict[str, object]]:
    """Return the settings that determine the results, grouped by owner."""
    plan = manifest.plan
    settings: dict[str, dict[str, object]] = {
        "the software": {f"the {name} version": manifest.versions.get(name) for name in RESULT_DEPENDENCIES},
        "the grid": {"tokenizer": plan.tokenizer, "journal": plan.journal, "trials": plan.trials},
        "the scoring": {"cached_price": plan.cached_price, "reader": plan.reader and plan.reader.options},
    }
    for label, suite in plan.suites.items():
        settings[f"the suite of {label}"] = {f"the {each.name} version": each.version for each in suite.metrics}
    if plan.model:
        settings["a model"] = plan.model.options
    for cell in plan.cells:
        settings[f"the environment {cell.env.label}"] = {"name": cell.env.name} | cell.env.options
        for component in (cell.memory, cell.agent):
            settings[f"{component.label} on {cell.env.label}"] = {"name": component.name} | component.options
    return settings
