"""Printing of actual and forecast spending."""

from typing import TYPE_CHECKING, Any

from ctwm_gym.cli._printing import print_json, print_table, print_text

if TYPE_CHECKING:
    from ctwm_gym.experiments import Cap, Forecast, Spent


def print_spending(spent: Spent, cap: Cap) -> None:
    text = (
        f"Paid for {spent.calls:,} requests: {spent.prompt_tokens:,} prompt and {spent.completion_tokens:,} "
        "completion tokens"
    )
    if unreported := spent.estimated_prompt_tokens + spent.estimated_completion_tokens:
        text += f", and about {unreported:,} that were not reported"
    if (cost := cap.compute_cost(spent)) is not None:
        text += f", costing {cost:,.4f}"
    print_text(f"{text}. Cached replies count in the comparison, and not here.")


def print_forecasts(forecasts: list[Forecast], as_json: bool) -> None:
    from msgspec.structs import asdict

    from ctwm_gym.experiments.tables import make_table

    counts = ("episodes", "calls", "prompt_tokens_estimated", "completion_tokens_most")
    total: dict[str, Any] = {name: sum(getattr(each, name) for each in forecasts) for name in counts}
    has_price = forecasts[0].cost is not None
    total["cost"] = sum(each.cost or 0 for each in forecasts) if has_price else None
    if as_json:
        print_json({"cells": forecasts, "total": total})
        return
    header = ["cell", "episodes left", "calls", "prompt tokens (estimate)", "reply tokens (at most)", "cost"]
    rows = {f"{each.env} / {each.memory} / {each.agent}": asdict(each) for each in forecasts} | {"total": total}
    cells = [[label, *(f"{row[name]:,}" for name in counts), f"{row['cost'] or 0:,.4f}"] for label, row in rows.items()]
    column_count = len(header) if has_price else len(header) - 1
    print_table(make_table("forecast", header[:column_count], [row[:column_count] for row in cells]), header_width=13)
    if not total["calls"]:
        print_text("Nothing here calls a model.")
        return
    print_text(
        "No model was called. Prompts are estimated from a few episodes, with filler for the replies. Retries and a "
        "reasoning model's thinking add to this, and cached replies and early termination reduce it."
        + ("" if has_price else " Pass --price IN,OUT for the cost.")
    )
