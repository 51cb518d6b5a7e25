"""The paper's studies. Each is a short sweep beside its analysis, and judges each claim by a rule that can fail."""

from ctwm_gym.experiments.studies._findings import (
    Claim,
    Findings,
    Ruling,
    Table,
    format_cell,
    is_study_folder,
    load_findings,
)
from ctwm_gym.experiments.studies._running import STUDIES, forecast_study, run_study
from ctwm_gym.experiments.studies._study import Settings

__all__ = [
    "STUDIES",
    "Claim",
    "Findings",
    "Ruling",
    "Settings",
    "Table",
    "forecast_study",
    "format_cell",
    "is_study_folder",
    "load_findings",
    "run_study",
]
