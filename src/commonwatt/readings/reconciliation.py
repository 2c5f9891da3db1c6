"""Gives a site's files of one layout the same conventions, and reuses those that its run stores.

In order of precedence, a table's convention comes from: its own conclusive evidence; the conclusive evidence of the
site's other files; the run; the pooled evidence of the site's files; the other sites with the same layout.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from commonwatt.core.series import Conventions, ConventionValue
from commonwatt.readings.conventions import Guess, GuessOverrides, Inference
from commonwatt.readings.raw_channels import Assumption, SiteInput

Source = TypeVar("Source")
ConventionLookup = Callable[[str], Conventions | None]
"""Returns the conventions that the run stores for a site name, or None if there is no such record."""

_MAX_PASS_COUNT = 4
"""Evidence can depend on other conventions: the counter check needs the date order and the decimal mark."""


def read_reconciled(
    iter_sources: Callable[[], Iterable[Source]],
    read_source: Callable[[Source, GuessOverrides], list[SiteInput]],
    get_site_name: Callable[[SiteInput], str],
    get_stored: ConventionLookup,
) -> list[SiteInput]:
    """Read every source, then read again those that need other conventions than they were read with.

    `iter_sources` is called for each pass, so that only one decompressed file is in memory at a time.
    `get_site_name` returns the name under which the files of one site are grouped.
    """
    sites_by_source = [read_source(source, {}) for source in iter_sources()]
    for pass_number in range(_MAX_PASS_COUNT + 1):
        site_inputs = [site for sites in sites_by_source for site in sites]
        guesses = _reconcile_guesses(site_inputs, get_site_name, get_stored)
        overrides_by_index = {}
        for index, sites in enumerate(sites_by_source):
            inferences = [inference for site in sites for inference in site.inferences]
            if any(guesses[inference].value != inference.applied_guess.value for inference in inferences):
                overrides_by_index[index] = {inference.key: guesses[inference] for inference in inferences}
        if not overrides_by_index or pass_number == _MAX_PASS_COUNT:
            break
        for index, source in enumerate(iter_sources()):
            if index in overrides_by_index:
                sites_by_source[index] = read_source(source, overrides_by_index[index])
    for site in site_inputs:
        _record_conventions(site, guesses, get_stored(get_site_name(site)))
    return site_inputs


def _reconcile_guesses(
    site_inputs: Sequence[SiteInput], get_site_name: Callable[[SiteInput], str], get_stored: ConventionLookup
) -> dict[Inference, Guess]:
    """Return the guess to apply for each inference of `site_inputs`."""
    groups: dict[tuple[str, str, str], list[Inference]] = defaultdict(list)
    for site in site_inputs:
        for inference in site.inferences:
            groups[get_site_name(site), inference.key.layout_id, inference.key.name].append(inference)
    guesses: dict[Inference, Guess] = {}
    values_by_layout: dict[tuple[str, str], set[ConventionValue]] = defaultdict(set)
    for (site_name, layout_id, name), inferences in groups.items():
        stored_value = (get_stored(site_name) or {}).get(layout_id, {}).get(name)
        site_guess = _infer_site_guess(inferences, stored_value)
        if site_guess and site_guess.is_conclusive:
            values_by_layout[layout_id, name].add(site_guess.value)
        for inference in inferences:
            guess = inference.own_guess if inference.own_guess.is_conclusive else site_guess or inference.own_guess
            if inference not in guesses or guess.is_conclusive:  # A table can have several sites.
                guesses[inference] = guess
    for inference, guess in guesses.items():
        values = values_by_layout[inference.key.layout_id, inference.key.name]
        is_unresolved = guess.value is None or any(assumption.unsafe for assumption in guess.assumptions)
        if inference.key.site_name is None and is_unresolved and not guess.is_conclusive and len(values) == 1:
            (value,) = values
            message = f"{inference.key.source}: the {inference.key.name} is assumed to be {value}, as at other sites."
            guesses[inference] = Guess(value, assumptions=[Assumption(message)] if guess.assumptions else [])
    return guesses


def _infer_site_guess(inferences: list[Inference], stored_value: ConventionValue | None) -> Guess | None:
    """Return the guess for the inconclusive `inferences` of one site and layout; None if its files disagree."""
    values = {inference.own_guess.value for inference in inferences if inference.own_guess.is_conclusive} - {None}
    if len(values) == 1:
        return Guess(values.pop(), is_conclusive=True)
    if stored_value is not None:
        return Guess(stored_value, is_conclusive=True)
    if values:
        return None
    first = inferences[0]
    return first.infer([inference.evidence for inference in inferences]) if len(inferences) > 1 else first.own_guess


def _record_conventions(site: SiteInput, guesses: Mapping[Inference, Guess], stored: Conventions | None) -> None:
    """Replace `site.inferences` with `site.conventions`, and update `site.assumptions` to match `guesses`."""
    new_keys = []
    for inference in site.inferences:
        key, applied_guess, guess = inference.key, inference.applied_guess, guesses[inference]
        if guess.value == applied_guess.value and set(applied_guess.assumptions) & set(site.assumptions):
            retained = [assumption for assumption in site.assumptions if assumption not in applied_guess.assumptions]
            site.assumptions = [*retained, *guess.assumptions]
        if applied_guess.value is None:
            continue
        site.conventions.setdefault(key.layout_id, {})[key.name] = applied_guess.value
        stored_value = (stored or {}).get(key.layout_id, {}).get(key.name)
        # A frame or a Parquet file has no text format, so its run stores no decimal mark or date order.
        is_evident_format = key.site_name is None and inference.own_guess.is_conclusive and stored_value is None
        if stored_value != applied_guess.value and not is_evident_format:
            new_keys.append(key)
            if stored_value is not None:
                message = f"{key.source}: the {key.name} is {applied_guess.value}, and was {stored_value} in training"
                site.assumptions.append(Assumption(f"{message}; check the file with commonwatt inspect."))
    if new_keys:  # The assumptions about this table were not logged in training.
        site.assumptions = [replace(assumption, is_overridable=False) for assumption in site.assumptions]
        if stored is not None and new_keys[0].layout_id not in stored:
            site.assumptions += [
                Assumption(f"The run was not trained on the layout of {text}.") for text in site.read_as
            ]
    site.inferences = []
