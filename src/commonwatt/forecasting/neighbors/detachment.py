"""The forecasts of a site without its neighbors' signals, which are the baseline for the exchange's gain."""

from commonwatt.forecasting.site_forecaster import SiteForecaster


def detach_signals(site: SiteForecaster) -> SiteForecaster:
    """Return a forecaster that ignores the signals and the external members of `site`.

    It shares the caches, so use both from one thread.
    """
    alone = SiteForecaster(site.model, site.series, site.settings)
    vars(alone).update(vars(site), member_runners=())
    return alone
