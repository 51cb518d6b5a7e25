"""A run's results, from the runner or from a run directory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cache, cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ctwm_gym.agents import iter_steps
from ctwm_gym.agents.episode import RecordedAgent
from ctwm_gym.decision import Call
from ctwm_gym.errors import CTWMError, InputError, check_choice
from ctwm_gym.experiments.episode import Episode, annotate_episodes
from ctwm_gym.experiments.frames import STEP_TABLES, Fields, iter_episode_rows, write_csv
from ctwm_gym.experiments.journal import RecordedStep, read_calls, read_decisions, read_journal
from ctwm_gym.experiments.plan import Cell, Job, RunPlan
from ctwm_gym.experiments.registry import add_import_path, make_env
from ctwm_gym.experiments.storage import Manifest, RunDirectory
from ctwm_gym.io.files import hash_file
from ctwm_gym.llm.spending import Spent, read_spending
from ctwm_gym.percept import Percept
from ctwm_gym.wrappers.monitors import UNITS, get_transition

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """The completed episodes of a grid, including failed ones, in the plan's order."""

    def __init__(
        self,
        plan: RunPlan,
        episodes: Iterable[Episode],
        directory: RunDirectory | None,
        spent: Spent,
        *,
        is_replay: bool = False,
    ) -> None:
        self.plan = plan
        self.episodes = annotate_episodes(episodes, plan.suites)
        self.is_replay = is_replay
        self.spent = spent
        self.path = directory.path if directory else None
        self._directory = directory
        self._data_checked = False

    @cached_property
    def jobs(self) -> list[Job]:
        """The job of each episode index."""
        return list(self.plan.jobs())

    @property
    def pending(self) -> int:
        """How many episodes have no result yet."""
        return len(self.jobs) - len(self.episodes)

    @cached_property
    def manifest(self) -> Manifest:
        """The plan, with the package versions and the data hashes."""
        return self._directory.manifest() if self._directory else Manifest.from_plan(self.plan)

    def select(self, env: str | None = None, memory: str | None = None, agent: str | None = None) -> list[Episode]:
        """Return the episodes with these labels, including failed ones."""
        episodes = self.episodes
        for kind, label in {"env": env, "memory": memory, "agent": agent}.items():
            if label is not None:
                check_choice(kind, label, dict.fromkeys(getattr(cell, kind).label for cell in self.plan.cells))
                episodes = [episode for episode in episodes if getattr(episode, kind) == label]
        return episodes

    def cell_label(self, cell: Cell) -> str:
        """Return the label of a cell's memory, with its environment and agent where the run has several."""
        varies = [len(set(labels)) > 1 for labels in zip(*(each.labels for each in self.plan.cells), strict=True)]
        varies[1] = True
        return " / ".join(label for label, needed in zip(cell.labels, varies, strict=True) if needed)

    def steps(self, episode: Episode, *, sessions: bool = True) -> Iterator[RecordedStep]:
        """Yield every step of an episode.

        Steps with nothing to decide, such as the sessions of a conversation, are read from the environment's data.
        With `sessions=False` that is not needed: they have no observation, and their facts are placeholders.
        The memory's text is always complete.
        """
        calls_by_step = defaultdict(list)
        for step, call in self.other_calls(episode):
            calls_by_step[step].append(call)
        for each in self._read_steps(episode, sessions, with_memory=True):
            yield replace(each, other_calls=tuple(calls_by_step[each.index])) if each.index in calls_by_step else each

    def other_calls(self, episode: Episode) -> list[tuple[int, Call]]:
        """Return the model calls of an episode's memory, embedder and judge, each with the index of its step."""
        logged = read_calls(self._directory.get_calls_path(self.jobs[episode.index])) if self._directory else []
        return [(each.step, each.call) for each in logged]

    def trace(self, episode: Episode, unit: str, *, sessions: bool = True) -> list[str]:
        """Return the ids that `VisitCountMonitor` counts for `unit` in an episode, in order of access."""
        check_choice("unit", unit, UNITS)
        ids: list[str] = []
        previous, action = None, None
        get_key = cache(attrgetter("key"))  # Full History shows each record thousands of times.
        for step in self._read_steps(episode, sessions and unit in ("reads", "writes"), with_memory=unit == "reads"):
            transition, visit = get_transition(previous, action, step.percept)
            if unit in ("reads", "writes"):
                ids += map(get_key, step.shown if unit == "reads" else step.written)
            elif unit == "states" and visit:
                ids.append(step.percept.state)
            elif unit == "transitions" and transition:
                ids.append(transition.key)
            previous, action = step.percept if step.decision else None, step.action
        return ids

    def to_pandas(self, table: str = "episodes") -> pd.DataFrame:
        """Return `table` as a data frame: "episodes", "steps", "observations" (with the memory's text) or "calls"."""
        import pandas as pd

        return pd.DataFrame(self._iter_rows(table))

    def to_csv(self, path: str | os.PathLike[str], table: str = "episodes") -> None:
        """Write `table`, as for `to_pandas`, to `path`. Text that looks like a formula gets a leading apostrophe."""
        write_csv(Path(path), self._iter_rows(table))

    def get_journal_path(self, episode: Episode) -> Path:
        if self._directory is None or not self.plan.journal:
            raise InputError("This run has no journal. Run it again with --out and journal=True.")
        file = self._directory.get_journal_path(self.jobs[episode.index])
        if not file.exists() and episode.finished:
            raise InputError(f"{file} is missing. Restore it, or run the experiment again in a new directory.")
        return file

    def check_errors(self) -> None:
        """Raise `CTWMError` if an episode raised an exception."""
        if errors := [episode.error for episode in self.episodes if episode.error]:
            raise CTWMError(f"{len(errors)} of {len(self.episodes)} episodes raised an error. First error: {errors[0]}")

    def check_data(self) -> None:
        """Raise `InputError` if a data file is missing or its hash differs from the manifest's."""
        for file in () if self._data_checked else self.plan.data_files:
            if not Path(file).is_file() or hash_file(file) != self.manifest.hashes[file]:
                raise InputError(f"This run refers to {file}, which is missing or has changed. Restore it.")
        self._data_checked = True

    def _read_steps(self, episode: Episode, sessions: bool, with_memory: bool) -> Iterator[RecordedStep]:
        file, last = self.get_journal_path(episode), None
        for last in read_journal(file, self._iter_observations(episode) if sessions else None, with_memory=with_memory):
            yield last
        if episode.finished and (last is None or last.decision is not None):
            raise InputError(f"{file} is corrupt: it ends before its episode does. Restore it, or use a new directory.")

    def _iter_observations(self, episode: Episode) -> Iterator[tuple[str, Percept]]:
        """Yield the environment's observation and percept for each line of the journal."""
        self.check_data()
        add_import_path(str(Path.cwd()))
        job = self.jobs[episode.index]
        with closing(make_env(job.cell.env)) as env:
            decisions = read_decisions(self.get_journal_path(episode), env.action_space)
            for _ in range(job.trials):
                for step in iter_steps(env, RecordedAgent(), recorded=decisions, **job.get_trial_arguments(0)):
                    yield step.observation, step.info["percept"]
                yield step.next_observation, step.next_info["percept"]

    def _iter_rows(self, table: str) -> Iterator[Fields]:
        if check_choice("table", table, ("episodes", *STEP_TABLES)) == "episodes":
            return iter_episode_rows(self.episodes, [job.cell.budget for job in self.jobs])
        rows = STEP_TABLES[table]
        return (row for episode in self.episodes for row in rows(episode, self.steps(episode, sessions=False)))


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read a run directory, which may be unfinished or still in use."""
    directory = RunDirectory(folder)
    plan = directory.manifest().plan
    return Run(plan, directory.episodes(plan.jobs()), directory, read_spending(directory.spending_file))
