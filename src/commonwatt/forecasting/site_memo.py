"""What a site's next forecast can reuse of its last one, as long as its series only gains ordinary readings."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from commonwatt.core.lazy import lazy_property
from commonwatt.core.series import SiteSeries
from commonwatt.forecasting.events.detection_cache import LevelHistories, get_level_histories
from commonwatt.forecasting.validation.delivery import ValidatedDelivery

if TYPE_CHECKING:
    from commonwatt.forecasting.site_batch import SiteFits


class SiteMemo:
    """Belongs to the successive forecasters of one site and one model. Not thread-safe."""

    def __init__(self) -> None:
        self._delivery: ValidatedDelivery | None = None
        self._fits: tuple[Hashable, SiteFits | None] = None, None
        self._level_histories: tuple[int, LevelHistories] | None = None

    @lazy_property
    def restated(self) -> "SiteMemo":
        """The memo for the site's restated series."""
        return SiteMemo()

    def extend_delivery(self, series: SiteSeries) -> ValidatedDelivery | None:
        """Return the validation of `series` if it follows from the last one."""
        if delivery := self._delivery and self._delivery.extend(series):
            self._delivery = delivery
        return delivery

    def set_delivery(self, delivery: ValidatedDelivery) -> None:
        """Keep the fits only if the readings that they came from are unchanged."""
        if not (self._delivery and delivery.is_continuation_of(self._delivery)):
            self._fits, self._level_histories = (None, None), None
        self._delivery = delivery

    def get_level_histories(self, usable: SiteSeries, end_index: int) -> LevelHistories:
        """Return `get_level_histories`, which without weather depends only on the readings before `end_index`."""
        is_reusable = self._delivery and usable is self._delivery.usable and 0 < end_index <= usable.raw_end_index
        if not is_reusable or usable.weather or usable.forecast_weather:
            return get_level_histories(usable, end_index)
        if not (self._level_histories and self._level_histories[0] <= end_index < self._level_histories[1].valid_until):
            self._level_histories = end_index, get_level_histories(usable, end_index)
        return self._level_histories[1]

    def get_fits(self, delivery: ValidatedDelivery, key: Hashable) -> "SiteFits | None":
        return self._fits[1] if delivery is self._delivery and key == self._fits[0] else None

    def set_fits(self, delivery: ValidatedDelivery, key: Hashable, fits: "SiteFits") -> None:
        if delivery is self._delivery:
            self._fits = key, fits
