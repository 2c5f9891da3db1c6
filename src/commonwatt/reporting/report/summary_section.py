"""The "Summary" section: how far off the forecasts are and whether joining helped, in plain words."""

from collections.abc import Sequence

import numpy as np

from commonwatt.evaluation.backtest_result import BacktestResult, estimate_gain
from commonwatt.evaluation.significance import GainEstimate
from commonwatt.reporting.page import Block, Note, StatCard, StatCardRow, format_count, format_percent
from commonwatt.reporting.plain_summary import describe_typical_error
from commonwatt.reporting.report.overview_section import get_coverage_tone
from commonwatt.reporting.verdict import get_outcome_tone


def build_summary_blocks(
    verdict: Note, results: Sequence[BacktestResult], horizon_text: str, attention_cards: Sequence[StatCard]
) -> list[Block]:
    """`verdict` is that of the "Accuracy" section, and `horizon_text` is a duration such as `24h`."""
    if not results:
        return [verdict, *([StatCardRow(attention_cards)] if attention_cards else [])]
    headline = describe_typical_error([(result.series.info.kind, result.relative_error) for result in results])
    day_count = int(np.median([result.day_count for result in results]))
    sentences = [f"They were tested on {format_count(day_count, 'past day')}, up to {horizon_text} ahead."]
    persistence_gain, local_gain = estimate_gain(results, "persistence"), estimate_gain(results, "local")
    if persistence_gain:
        sentences.append(_describe_gain(persistence_gain, "simply repeating earlier readings"))
    blocks: list[Block] = [Note(headline or "The tested readings are all zero.", " ".join(sentences))]
    if local_gain:
        text = _describe_gain(local_gain, "each site forecasting on its own")
        if (compared_count := sum("local" in result.baselines_kw for result in results)) < len(results):
            text += f" That was tested at {compared_count:,} of the {len(results):,} sites."
        blocks.append(Note(verdict.headline, text, verdict.tone))
    elif persistence_gain and persistence_gain.outcome == "worse":
        blocks = [Note(headline or verdict.headline, " ".join(sentences), get_outcome_tone("worse"))]
    coverage = float(np.mean([result.coverage for result in results]))
    coverage_card = StatCard(
        "Readings inside the forecast range", format_percent(coverage), "the aim is 80%", get_coverage_tone(coverage)
    )
    return [*blocks, StatCardRow([*attention_cards, coverage_card])]


def _describe_gain(estimate: GainEstimate, alternative: str) -> str:
    if not round(estimate.gain, 2):
        return f"The errors are about the same as from {alternative}."
    comparison = f"{abs(estimate.gain):.0%} {'smaller' if estimate.gain > 0 else 'larger'}"
    caveat = "" if estimate.outcome in ("better", "worse") else ", though that could be chance"
    return f"The errors are {comparison} than from {alternative}{caveat}."
