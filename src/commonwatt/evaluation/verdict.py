"""Whether joining the federation helped, from a backtest or from a deployed site's validation scores.

Both express the evidence as a `GainEstimate` over training alone, so they share its sign (positive if joining helped),
its classification (`GainEstimate.outcome`) and the wording here.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from commonwatt.core import metrics
from commonwatt.core.text import escape_control_characters
from commonwatt.evaluation.backtest_result import BacktestResult, estimate_gain
from commonwatt.evaluation.baselines import BASELINE_LABELS
from commonwatt.evaluation.gain_split import GainSplit, split_gain
from commonwatt.evaluation.significance import CONFIDENCE_LEVEL, MIN_TEST_DAYS, GainEstimate, SignificanceOutcome

_VALIDATION_GAIN_TOLERANCE = 0.01
"""Validation scores have no daily errors to bootstrap, so the gain plus or minus this value serves as the interval."""

JOINING_LABELS: dict[SignificanceOutcome, str] = {
    "better": "helped",
    "worse": "hurt",
    "no clear difference": "no clear effect",
    "too uncertain": "too uncertain",
    "too few days": "too few days",
}
_JOINING_HEADLINES: dict[SignificanceOutcome, str] = {
    "better": "Joining helped.",
    "worse": "Joining made the forecasts worse.",
    "no clear difference": "Joining made no clear difference.",
    "too uncertain": "It is too early to tell whether joining helped: the test days differ too much.",
    "too few days": f"It is too early to tell whether joining helped: that takes {MIN_TEST_DAYS} test days.",
}
_PERSISTENCE_HEADLINES: dict[SignificanceOutcome, str] = {
    "better": "The forecasts beat persistence.",
    "worse": "The forecasts are worse than persistence.",
    "no clear difference": "The forecasts are not clearly better than persistence.",
    "too uncertain": "It is too early to judge the forecasts: the test days differ too much.",
    "too few days": f"It is too early to judge the forecasts: that takes {MIN_TEST_DAYS} test days.",
}


@dataclass(frozen=True)
class Verdict:
    headline: str
    explanation: str
    outcome: SignificanceOutcome | None = None
    """The outcome that `headline` states, or None if the headline does not depend on the gain."""

    def __str__(self) -> str:
        return escape_control_characters(f"{self.headline} {self.explanation}")


def build_backtest_verdict(results: Sequence[BacktestResult], kept_round: int | None) -> Verdict:
    """Return the verdict against training alone if any of `results` has that baseline, else against persistence.

    `kept_round` is the round that produced the run's shared weights, or 0 for the initial weights.
    """
    baseline = "local" if any("local" in result.baselines_kw for result in results) else "persistence"
    estimate = estimate_gain(results, baseline)
    assert estimate
    description = _describe_gain(estimate, baseline)
    if estimate.has_informative_interval:
        interval = format_confidence_interval(estimate)
        description += f" ({CONFIDENCE_LEVEL:.0%} confidence interval of the gain: {interval})"
    sentences = [f"The error is {description}.", *_describe_site_outcomes(results, baseline)]
    split = split_gain(results)
    split_sentences = _describe_split(split, results) if split.exchange else []
    if baseline == "persistence":
        sentences[1:1] = split_sentences
        return Verdict(_PERSISTENCE_HEADLINES[estimate.outcome], " ".join(sentences), estimate.outcome)
    if persistence_estimate := estimate_gain(results, "persistence"):
        caveat = "" if persistence_estimate.outcome in ("better", "worse") else ", though that could be luck"
        subject = "The error" if split.exchange else "It"
        sentences.insert(1, f"{subject} is {_describe_gain(persistence_estimate, 'persistence')}{caveat}.")
    sentences[1:1] = split_sentences
    return _build_joining_verdict(estimate, kept_round, " ".join(sentences), split.exchange)


def build_validation_verdict(scores: Mapping[str, float], kept_round: int | None) -> Verdict:
    """Return the verdict from one site's validation `scores`. `kept_round` is as in `build_backtest_verdict`.

    This compares the personalized network with the local one. The ensemble's RMSE would be optimistic, because its
    weights are fitted on the validation period.
    """
    federated_rmse_kw = scores.get("personal_rmse_kw", math.nan)
    local_rmse_kw = scores.get("local_rmse_kw", math.nan)
    gain = metrics.compute_skill(federated_rmse_kw, local_rmse_kw)
    if math.isnan(gain):
        return Verdict(
            "It is unknown whether joining helped.", "This site has no validated model of its own to compare with."
        )
    estimate = GainEstimate(gain, gain - _VALIDATION_GAIN_TOLERANCE, gain + _VALIDATION_GAIN_TOLERANCE)
    explanation = (
        f"The error is {_describe_gain(estimate, 'local')} on this site's validation period: an RMSE of "
        f"{federated_rmse_kw:.4g} kW for the federation's model, tuned here, against {local_rmse_kw:.4g} kW."
    )
    return _build_joining_verdict(estimate, kept_round, explanation)


def format_confidence_interval(estimate: GainEstimate) -> str:
    """Return both bounds of the interval, or the outcome if the interval is uninformative.

    The interval is asymmetric, because a gain is at most 100% and a loss is unbounded.
    """
    if not estimate.has_informative_interval:
        return estimate.outcome
    decimals = int(estimate.high - estimate.low < 0.1)
    return f"{estimate.low:+.{decimals}%} to {estimate.high:+.{decimals}%}"


def _build_joining_verdict(
    estimate: GainEstimate, kept_round: int | None, explanation: str, exchange: GainEstimate | None = None
) -> Verdict:
    if kept_round == 0 and exchange:
        cause = "No round improved on the starting weights, so only the exchange's gain is due to joining."
        outcome = exchange.outcome if estimate.outcome == "better" else estimate.outcome
        return Verdict(_JOINING_HEADLINES[outcome], f"{explanation} {cause}", outcome)
    if kept_round == 0:
        cause = "No round improved on the starting weights, so any difference comes from the sites' own training."
        return Verdict("Joining added nothing.", f"{cause} {explanation}")
    return Verdict(_JOINING_HEADLINES[estimate.outcome], explanation, estimate.outcome)


def _describe_split(split: GainSplit, results: Sequence[BacktestResult]) -> list[str]:
    """Return sentences on the parts of a gain that includes the exchange."""

    def describe_part(estimate: GainEstimate) -> str:
        caveat = ", not significant" if estimate.outcome == "no clear difference" else ""
        return f"{estimate.gain:+z.1%} ({format_confidence_interval(estimate)}{caveat})"

    assert split.exchange
    weights_clause = f", and the shared weights {describe_part(split.shared_weights)}" if split.shared_weights else ""
    sentences = [f"The neighbor exchange contributes a gain of {describe_part(split.exchange)}{weights_clause}."]
    late_results = [result for result in results if result.latency_steps]
    if len(late_results) < len(results) and (late_gain := split_gain(late_results).exchange):
        sentences.append(f"Where readings arrive late, the exchange's gain is {describe_part(late_gain)}.")
    return sentences


def _describe_gain(estimate: GainEstimate, baseline: str) -> str:
    """Return a predicate for the error, such as `3.1% lower than with training alone`."""
    if not round(estimate.gain, 3):
        return f"the same as with {BASELINE_LABELS[baseline]}"
    direction = "lower" if estimate.gain >= 0 else "higher"
    return f"{abs(estimate.gain):.1%} {direction} than with {BASELINE_LABELS[baseline]}"


def _describe_site_outcomes(results: Sequence[BacktestResult], baseline: str) -> list[str]:
    """Return a sentence that counts the significant outcomes, or no sentence for a single site or no such outcome."""
    outcome_counts = Counter(estimate.outcome for result in results if (estimate := estimate_gain([result], baseline)))
    if outcome_counts.total() < 2 or not (outcome_counts["better"] or outcome_counts["worse"]):
        return []
    better_count, worse_count = (outcome_counts[outcome] or "none" for outcome in ("better", "worse"))
    counts_text = (
        f"clearly better at {better_count} of {outcome_counts.total()} sites, and clearly worse at {worse_count}"
    )
    return [f"Compared with {BASELINE_LABELS[baseline]}, the forecasts are {counts_text}."]
