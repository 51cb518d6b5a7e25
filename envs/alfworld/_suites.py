"""The suites for single games and for chores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctwm_gym.envs.alfworld.games import get_floor_plan
from ctwm_gym.step import Step
from ctwm_gym.suite import Metric, Suite, Verdict


class _GameFileSuite(Suite):
    """One episode for each game file."""

    data_option = "data_dir"
    memories = "ctwm,topk,graph,bm25,full-history,none"

    def episodes(self, env: Any) -> Sequence[dict[str, Any]]:
        return list(env.episodes())

    def get_cluster(self, env: Any, options: dict[str, Any]) -> str | None:
        floor_plan = get_floor_plan(Path(options["game"]))
        return floor_plan if floor_plan.isdecimal() else None

    def data_files(self, env: Any) -> Sequence[Path]:
        return list(env.data_files())

    def group(self, env: Any) -> str:
        return str(env.episode_group())


class ALFWorldSuite(_GameFileSuite):
    """Single games. Prediction error is omitted, because a good policy repeats no transition within a game."""

    unit = "game"
    metrics = (
        Metric(
            "success",
            "success",
            "Success is the share of games that were won.",
            binary=True,
            if_unfinished=0.0,
            of_agent=True,
        ),
        Metric("steps", "steps", "Steps are a game's commands, won or lost.", higher_is_better=False, of_agent=True),
    )

    def scripted_agent(self, env: Any) -> str:
        return "searcher"

    def score(self, env: Any, last: Step) -> dict[str, float]:
        return {"success": float(last.next_info["won"])}

    def verdict(self, env: Any, step: Step) -> Verdict | None:
        won = step.next_info["won"]
        return None if step.outcome is None else Verdict(won, "won" if won else "lost")


class ChoresSuite(_GameFileSuite):
    """Sequences of chores. Each chore is scored at its final step."""

    unit = "house"
    metrics = (
        Metric("success", "success", "Success is the share of chores that were won.", if_unfinished=0.0, of_agent=True),
        Metric(
            "rare_success",
            "rare objects",
            "Rare objects are the half that chores ask for least, and the figure is the success on them.",
            if_unfinished=0.0,
            of_agent=True,
        ),
        Metric(
            "common_success",
            "common objects",
            "Common objects are the other half.",
            tested=False,
            if_unfinished=0.0,
            of_agent=True,
        ),
    )

    def scripted_agent(self, env: Any) -> str:
        return "housekeeper"

    def score_step(self, env: Any, step: Step) -> dict[str, float]:
        if env.ended_chore is None or not step.taken:
            return {}
        won = float(step.next_info["won"])
        return {"success": won, "rare_success" if env.ended_chore.is_rare else "common_success": won}

    def verdict(self, env: Any, step: Step) -> Verdict | None:
        if step.outcome is not None:
            return Verdict(label=f"won {env.chores_won} of {env.chores_ended}")
        if (chore := env.ended_chore) is None:
            return None
        won = step.next_info["won"]
        details = [("Chore", chore.text), ("Object", "rare" if chore.is_rare else "common")]
        details += [
            (f"Where {item} was", source) for item, source in zip(chore.goal.objects, chore.sources, strict=True)
        ]
        return Verdict(won, "won" if won else "lost", tuple(details))
