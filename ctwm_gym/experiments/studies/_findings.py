"""The results of a study, and their file format."""

import os
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from ctwm_gym.errors import InputError
from ctwm_gym.experiments.statistics import Estimate
from ctwm_gym.experiments.storage import RunDirectory
from ctwm_gym.experiments.tables import format_value
from ctwm_gym.io import stored
from ctwm_gym.llm.spending import Spent

FORMAT = 1
FILE = "findings.json"
MAIN = "main"
"""The run that every study has."""

Cell = str | int | float | Estimate | None


class Ruling(StrEnum):
    """The verdict on one of the paper's claims."""

    HELD = "held"
    DID_NOT_HOLD = "did not hold"
    NEEDS_A_MODEL = "needs a model"
    TOO_LITTLE_DATA = "too little data"

    @classmethod
    def of(cls, held: bool | None, *, lacks_model: bool = False) -> Ruling:
        """`held` is None where the rule could not be applied."""
        if lacks_model:
            return cls.NEEDS_A_MODEL
        return cls.TOO_LITTLE_DATA if held is None else cls.HELD if held else cls.DID_NOT_HOLD


class Claim(Struct, frozen=True):
    """A claim, the paper's result and the measured one, and the rule that decides the verdict."""

    claim: str
    paper: str
    ours: str
    rule: str
    verdict: Ruling


class Table(Struct, frozen=True):
    """A table of a study's results, as findings.json stores it."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    curve: bool = False
    """The first column is a number against which each other column can be plotted."""


class Findings(stored.Versioned, frozen=True):
    """findings.json."""

    study: str
    title: str
    setup: list[str]
    """A sentence for each run."""
    model: str | None
    """None when every agent was scripted."""
    paper_size: bool
    """False when `quick`, `steps`, `seeds` or `episodes` was set."""
    claims: list[Claim]
    tables: list[Table]
    notes: list[str]
    runs: list[str]
    """The run directories next to this file."""
    spent: Spent


def format_cell(cell: Cell) -> str:
    """Format a table cell for the terminal and the report."""
    return format_value(cell)


def is_study_folder(folder: str | os.PathLike[str]) -> bool:
    """Return whether the directory `folder` contains a study, finished or not."""
    return RunDirectory(Path(folder, MAIN)).manifest_file.is_file()


def load_findings(folder: str | os.PathLike[str]) -> Findings:
    """Load the findings that `run_study` wrote to the directory `folder`."""
    file = Path(folder, FILE).expanduser()
    if not file.is_file():
        raise InputError(f"{folder} has no {FILE}. Run `ctwm-gym study NAME --out DIRECTORY` to completion.")
    return stored.read_versioned(file, Findings, FORMAT)
