"""Convert a run to flat rows, for pandas and CSV."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from ctwm_gym.decision import Decision
from ctwm_gym.experiments.episode import Episode
from ctwm_gym.experiments.journal import RecordedStep
from ctwm_gym.io.files import write_atomically
from ctwm_gym.wrappers.token_monitor import Usage

Fields = dict[str, Any]

_DECISION_FIELDS = [name for name in Decision.__struct_fields__ if name not in ("action", "calls")]
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def iter_episode_rows(episodes: Sequence[Episode], budgets: Sequence[int | None]) -> Iterator[Fields]:
    """Yield a row per episode. An unfinished one has only its failure scores, so `groupby().mean()` is correct."""
    metrics = dict.fromkeys(name for episode in episodes for name in episode.metrics | episode.scores)
    for episode in episodes:
        yield _make_row(
            episode,
            group=episode.group,
            budget=budgets[episode.index],
            outcome=episode.outcome,
            finished=episode.finished,
            error=episode.error,
            failed_decisions=sum(episode.failures.values()),
            final_action=episode.final_action,
            **metrics | episode.scores,
        )


def _iter_step_rows(episode: Episode, steps: Iterable[RecordedStep]) -> Iterator[Fields]:
    for step, next_step in pairwise(chain(steps, [None])):
        if step and (decision := step.decision):
            usage = Usage.from_calls(decision.calls)
            yield _make_row(
                episode,
                step=step.index,
                state=step.percept.state,
                action=step.action,
                next_state=next_step and next_step.percept.state,
                reward=step.reward,
                **{name: getattr(decision, name) for name in _DECISION_FIELDS},
                memory_tokens=step.memory_tokens,
                records_shown=len(step.shown),
                prompt_tokens_api=usage.prompt_tokens,
                completion_tokens_api=usage.completion_tokens,
            )


def _iter_observation_rows(episode: Episode, steps: Iterable[RecordedStep]) -> Iterator[Fields]:
    return (
        _make_row(episode, step=step.index, observation=step.observation, memory_text=step.memory) for step in steps
    )


def _iter_call_rows(episode: Episode, steps: Iterable[RecordedStep]) -> Iterator[Fields]:
    for step in steps:
        for call in (*(step.decision.calls if step.decision else ()), *step.other_calls):
            fields = asdict(call)
            if fields.pop("tool_calls"):
                fields["reply"] = call.output
            prompt = "\n\n".join(f"{message['role']}: {message['content']}" for message in fields.pop("messages"))
            yield _make_row(episode, step=step.index, prompt=prompt, **fields)


STEP_TABLES = {"steps": _iter_step_rows, "observations": _iter_observation_rows, "calls": _iter_call_rows}


def write_csv(path: Path, rows: Iterator[Fields]) -> None:
    # Excel decodes a file as UTF-8 only after a byte order mark.
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(row)
            writer.writerow(map(escape_formula, row.values()))


def _make_row(episode: Episode, /, **values: Any) -> Fields:
    keys = {name: getattr(episode, name) for name in ("env", "memory", "agent", "unit", "seed")}
    return {
        # Neither UTF-8 nor Arrow, pandas' string storage, can encode a lone surrogate.
        name: value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
        for name, value in ({"episode": episode.index} | keys | values).items()
    }


def escape_formula(value: Any) -> Any:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES) else value
