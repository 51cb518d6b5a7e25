"""The study of access concentration on models' logged paths against random paths, and of their own reuse."""

import os
import random
from collections import Counter
from dataclasses import replace
from typing import Any

import gymnasium as gym

from ctwm_gym.audit import TailAudit, TailVerdict, audit_tail
from ctwm_gym.envs.alfworld import ALFWorldEnv
from ctwm_gym.envs.logs import LogsEnv
from ctwm_gym.errors import InputError
from ctwm_gym.experiments.config import Spec
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.studies import accesses
from ctwm_gym.experiments.studies._findings import MAIN, Cell, Claim, Ruling, Table
from ctwm_gym.experiments.studies._study import Analysis, Settings, StudyRuns
from ctwm_gym.experiments.studies.rules import PairedMetric, compute_mean, estimate_metric

_LOGGED, _RANDOM = "logged path", "random path"
_AUTHORS_MEMORY = "reservoir"  # As in their code at 92f7541.
_MEMORIES = (_AUTHORS_MEMORY, "ctwm")
_MIN_BUDGET = 256  # Three of the reservoir's records fit, also where an action is a tool call.
_SPANS, _SOURCES = "spans", "source observations"
_QUICK_EPISODES = 8
_REPLAY_ID = "CTWM-LoggedALFWorld-v0"


class LoggedGamesEnv(LogsEnv):
    """Replays each episode of a log on the ALFWorld game that its `game` field names, for as many steps as it has.

    It takes the logged actions or, with `at_random`, admissible actions drawn uniformly.
    """

    def __init__(self, path: str | os.PathLike[str], at_random: bool) -> None:
        super().__init__(path)
        self._at_random = at_random
        self._game = ALFWorldEnv()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed, options=options)
        self._random = random.Random(f"{seed} {self.episode}")
        observation, self._info = self._game.reset(options={"game": self.log.read_fields(self.episode)["game"]})
        return observation, self._info

    def step(self, action: Any) -> tuple[str, float, bool, bool, dict[str, Any]]:
        logged_observation, _, log_ended, _, logged = super().step(action)
        self.needed = ()  # A random path has no needs, so neither path is scored on them.
        command = self._random.choice(self._info["admissible_actions"]) if self._at_random else logged["action_text"]
        observation, reward, won, _, self._info = self._game.step(command)
        # A log may omit the start of an observation, such as "You arrive at loc 12."
        if not self._at_random and not observation.strip().endswith(logged_observation.strip()):
            raise InputError(
                f"Episode {self.episode} does not replay: after {command!r} the log has {logged_observation!r}, and "
                f"the game says {observation!r}. Set ALFWORLD_DATA to the games on which the log was made."
            )
        return observation, reward, won or log_ended, False, self._info | {"action_text": command}


gym.register(_REPLAY_ID, f"{__name__}:LoggedGamesEnv", disable_env_checker=True)


def make_model_traces_specs(settings: Settings) -> dict[str, Spec]:
    if settings.model is not None:
        raise InputError("The model-traces study reads a model's logs, and calls none. Pass --data and no --model.")
    if settings.seeds is not None:
        raise InputError("The model-traces study does not accept seeds: the audit would count each logged path again.")
    logs = LogsEnv(settings.data)
    log, budget = logs.log, max(_MIN_BUDGET, logs.metadata["memory_budget"])
    envs: list[Any] = [{"name": "logs", "label": _LOGGED}]
    if all(_names_alfworld_game(log.read_fields(name)) for name in log.names):
        replay = {"name": f"{__name__}:{_REPLAY_ID}"}
        envs = [replay | {"label": label, "at_random": label == _RANDOM} for label in (_LOGGED, _RANDOM)]
    if settings.data is not None:
        envs = [env | {"path": str(log.path)} for env in envs]
    episodes = min(_QUICK_EPISODES, len(log.names)) if settings.quick else None
    return {MAIN: replace(settings, data=None).spec(envs, list(_MEMORIES), budget=budget, episodes=episodes)}


def _names_alfworld_game(record: Any) -> bool:
    return isinstance(record, dict) and str(record.get("game")).endswith(".tw-pddl")


def analyse_model_traces(study_runs: StudyRuns) -> Analysis:
    run = accesses.measure_accesses(study_runs, audit=False)
    episodes = {(cell.memory.name, cell.env.label): run.select(*cell.labels) for cell in run.plan.cells}
    audits = {key: _audit_pooled_counts(each) for key, each in episodes.items()}
    is_sample = study_runs.settings.data is None
    claims = [
        _make_concentration_claim(memory, episodes[memory, _LOGGED], episodes.get((memory, _RANDOM), []), is_sample)
        for memory in _MEMORIES
    ]
    claims.append(_make_tail_claim(audits[_AUTHORS_MEMORY, _LOGGED], audits.get((_AUTHORS_MEMORY, _RANDOM)), is_sample))
    cases = [run.jobs[each.index].case for each in episodes[_AUTHORS_MEMORY, _LOGGED]]
    names = [case.options["episode"] for case in cases if case.options]
    reuse = _audit_reuse(LogsEnv(study_runs.settings.data), names)
    claims.append(_make_reuse_claim(reuse[_SPANS], is_sample))
    rows: list[list[Cell]] = [
        [
            *key,
            estimate_metric(each, accesses.GINI),
            compute_mean(each, accesses.MAX_OVER_MEDIAN),
            audits[key].n,
            str(audits[key].verdict),
        ]
        for key, each in sorted(episodes.items())
    ]
    notes = [
        accesses.UNIT_NOTE,
        "Reuse counts the steps that needed a span, or any span that first appeared in an observation, as needed "
        "recall defines it. No memory affects it. Items that no step needed are not counted.",
        "The actions come from the log. Gini and max over median are means over episodes. The audit pools the "
        "records of all episodes, since one episode has too few, so long and short episodes also widen its tail.",
    ]
    if (_AUTHORS_MEMORY, _RANDOM) in episodes:
        notes.append("A random path plays the same game for as many steps, or until it wins, with admissible actions.")
    else:
        notes.append("There is no random control: that needs a log whose episodes each name an ALFWorld `game`.")
    if is_sample:
        notes.append("This is the shipped log of a scripted agent. Pass a model's log with --data.")
    header = ["memory", "path", "Gini", "max over median", "records", "audit"]
    return Analysis(
        claims, [Table("Accesses (writes plus reads), by path", header, rows), _tabulate_reuse(reuse)], notes
    )


def _audit_reuse(logs: LogsEnv, episode_names: list[str]) -> dict[str, TailAudit]:
    """Audit the number of steps that needed each span, and each source observation, pooled over episodes."""
    counts: dict[str, Counter[object]] = {_SPANS: Counter(), _SOURCES: Counter()}
    for name in episode_names:
        for step in logs.read_episode(name).steps:
            counts[_SPANS].update({(name, need.text) for need in step.needs})
            counts[_SOURCES].update({(name, need.source_step) for need in step.needs})
    return {unit: audit_tail(sorted(each.values()), unit=unit) for unit, each in counts.items()}


def _tabulate_reuse(audits: dict[str, TailAudit]) -> Table:
    rows: list[list[Cell]] = [
        [unit, audit.n, measured.total, measured.gini, measured.top10_share, audit.histogram[-1][0], str(audit.verdict)]
        for unit, audit in audits.items()
        if (measured := audit.concentration)
    ]
    return Table("The agent's own reuse", ["unit", "items", "uses", "Gini", "top-10% share", "maximum", "audit"], rows)


def _make_reuse_claim(audit: TailAudit, is_sample: bool) -> Claim:
    label = TailVerdict.TRUNCATED_POWER_LAW
    return Claim(
        "What a model itself reuses from its history is truncated-power-law-compatible",
        "not measured",
        str(audit.verdict),
        "The audit says so of the number of steps that needed each span.",
        Ruling.of(
            None if audit.verdict is TailVerdict.TOO_LITTLE_DATA else audit.verdict is label, lacks_model=is_sample
        ),
    )


def _audit_pooled_counts(episodes: list[Episode]) -> TailAudit:
    return audit_tail([count for episode in episodes for count in episode.counts[accesses.UNIT]], unit="records")


def _make_concentration_claim(memory: str, logged: list[Episode], control: list[Episode], is_sample: bool) -> Claim:
    pair = PairedMetric(logged, control, accesses.GINI)
    difference = pair.difference
    return Claim(
        f"A model's path concentrates the accesses of the {memory} memory more than a random path does",
        "more concentrated",
        f"Gini {pair.format_with_interval()}" if control else "no random control",
        "The 95% interval of the paired difference in an episode's Gini lies above 0.",
        Ruling.of(None if difference is None or difference.low is None else difference.low > 0, lacks_model=is_sample),
    )


def _make_tail_claim(logged: TailAudit, control: TailAudit | None, is_sample: bool) -> Claim:
    label = TailVerdict.TRUNCATED_POWER_LAW
    held = logged.verdict is label and (control is None or control.verdict is not label)
    return Claim(
        "Under a model's policy the access counts are truncated-power-law-compatible",
        str(label),
        f"{_LOGGED}: {logged.verdict}" + (f"; {_RANDOM}: {control.verdict}" if control else ""),
        f"The audit says so of the {_AUTHORS_MEMORY} memory on the logged paths, and not on any random control.",
        Ruling.of(None if logged.verdict is TailVerdict.TOO_LITTLE_DATA else held, lacks_model=is_sample),
    )
