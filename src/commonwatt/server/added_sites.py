"""Sites that the service forecasts with the shared model until a retraining includes them."""

import copy
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from commonwatt.core.series import SiteInfo
from commonwatt.model.registry import initialize_weights
from commonwatt.readings.database.site_definitions import SiteDefinition
from commonwatt.readings.site_builder import SiteBuilder
from commonwatt.site.site_model import SiteModel
from commonwatt.training.run import Run

MAX_ADDED_SITES = 10_000


def define_new_sites(
    run: Run, builder: SiteBuilder, fields_by_site: Mapping[str, dict[str, Any]]
) -> dict[str, SiteDefinition]:
    """Return definitions with the step of most sites of `run`, and by default the time zone that all of them have."""
    if not fields_by_site:
        return {}
    ((step_s, _),) = Counter(model.step_s for model in run.sites.values()).most_common(1)
    timezones = {builder.get_overrides(name).timezone for name in run.sites}
    timezone = builder.settings.timezone or (timezones.pop() if len(timezones) == 1 else None)
    defaults = {"timezone": timezone} if timezone else {}
    return {
        name: SiteDefinition(defaults | fields, {}, step_s, is_step_fixed=False, is_added=True)
        for name, fields in fields_by_site.items()
    }


def update_definitions(
    run: Run, builder: SiteBuilder, stored: Mapping[str, SiteDefinition], activated_names: Collection[str]
) -> dict[str, SiteDefinition]:
    """Return `stored` with the current metadata of `run`, and the sites file's rows that are in `activated_names`."""
    added = {name: definition for name, definition in stored.items() if definition.is_added}
    listed_rows = {name: fields for name, fields in builder.listed_sites.items() if name not in run.sites}
    definitions = dict(stored) | define_new_sites(
        run, builder, {name: fields for name, fields in listed_rows.items() if name in activated_names}
    )
    for name, model in run.sites.items():
        metadata = builder.resolve_site_metadata(name)
        fields = {key: value for key, value in metadata.items() if key != "name" and value is not None}
        definitions[name] = SiteDefinition(fields, model.conventions or {}, model.step_s, True, is_added=False)
    for name, definition in added.items():
        definitions[name] = definition._replace(fields=definition.fields | builder.listed_sites.get(name, {}))
    return definitions


def extend_builder(builder: SiteBuilder, added: Mapping[str, SiteDefinition]) -> SiteBuilder:
    builder = copy.copy(builder)
    builder.define_sites(added)
    return builder


def build_shared_models(run: Run, builder: SiteBuilder, added: Mapping[str, SiteDefinition]) -> dict[str, SiteModel]:
    """Return a model with the weights that `forecast` gives an unknown site, for each of `added` that `run` lacks."""
    members = {"shared": run.shared or initialize_weights(run.settings)} if added else {}
    return {
        name: SiteModel(
            replace(SiteInfo(**builder.resolve_site_metadata(name)), **definition.fields), definition.step_s, 0, members
        )
        for name, definition in added.items()
        if name not in run.sites
    }
