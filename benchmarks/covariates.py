"""Add a price response to a suite's load, and measure how much of the extra squared error the price removes.

python benchmarks/covariates.py SUITE [--quick]

The hourly price has a daily shape and autocorrelated noise. Each response has a quarter of the standard deviation of
the site's load. A run with one training step forecasts 24 hours from every eleventh origin of the first 90 test days.
Errors are squared, divided by the site's variance, and averaged over the sites.
"""

from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
from scipy.signal import lfilter
from script_utils import QUICK_TRAINING, create_parser, print_header, print_row

import commonwatt
from commonwatt.forecasting import build_forecasters
from commonwatt.forecasting.lookback import get_actual_kw
from commonwatt.forecasting.origins import select_backtest_origins

RESPONSE_SIZE = 0.25
TEST_DAYS = 90
ORIGIN_STRIDE = 11
NOISE_CORRELATIONS = (0, 0, 0, 0.5, 0.8, 0.9, 0.95, 0.99, 0.997, 0.999)
PRICE = (pl.col("price") - pl.col("price").mean()) / pl.col("price").std()
RESPONSES = {
    "Linear": -PRICE,
    "Above a threshold": -(PRICE > 0.9).cast(float),
    "Proportional to load": -PRICE * pl.col("power_kw"),
    "Linear, with a rebound": 0.6 * PRICE.shift(4).rolling_mean(4).fill_null(0) - PRICE,
}


def generate_autoregression(rng, length, correlation):
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=length))


def generate_covariates(readings):
    """Return an hourly table of each site's price and noise."""
    rng, tables = np.random.default_rng(16), []
    for (site,), rows in readings.sort("site").group_by("site", maintain_order=True):
        first_time, last_time = rows["timestamp"].min(), rows["timestamp"].max() + timedelta(days=2)
        times = pl.datetime_range(first_time, last_time, "1h", eager=True).dt.truncate("1h")
        angles = times.dt.hour().to_numpy() * np.pi / 12
        price = 80 + 14 * np.sin(angles - np.pi) + 9 * np.sin(2 * angles - 2.6)
        price += 18 * generate_autoregression(rng, len(times), 0.9) + 9 * generate_autoregression(
            rng, len(times), 0.994
        )
        noise = {
            f"noise_{number}": generate_autoregression(rng, len(times), correlation)
            for number, correlation in enumerate(NOISE_CORRELATIONS)
        }
        tables.append(pl.DataFrame({"site": site, "timestamp": times, "price": price, **noise}))
    return pl.concat(tables)


def add_response(readings, prices, response):
    hour = pl.col("timestamp").dt.truncate("1h")
    table = readings.with_columns(hour=hour).join(prices.rename({"timestamp": "hour"}), on=["site", "hour"])
    scaled_kw = response / response.std() * RESPONSE_SIZE * pl.col("power_kw").std()
    table = table.sort("site", "timestamp").with_columns(pl.col("power_kw") + scaled_kw.over("site"))
    return table.drop("hour", "price")


def measure_errors(run, readings, variance_by_site, **covariates):
    """Return the squared error in the first hour, the squared error over the horizon, and the 80% band's coverage."""
    scores = []
    for site in build_forecasters(run, readings.drop("test_start"), **covariates):
        origins = select_backtest_origins(site, None)[::ORIGIN_STRIDE]
        origins = origins[site.can_forecast(origins)]
        forecasts_kw, actual_kw = site.predict(origins), get_actual_kw(site.series, origins, site.horizon)
        squares = (forecasts_kw[..., 0] - actual_kw) ** 2 / variance_by_site[site.series.info.name]
        is_covered = (forecasts_kw[..., 1] <= actual_kw) & (actual_kw <= forecasts_kw[..., 3])
        first_hour = squares[:, : 3600 // site.series.step_s]
        scores.append([np.nanmean(first_hour), np.nanmean(squares), is_covered[~np.isnan(actual_kw)].mean()])
    return np.mean(scores, axis=0)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--quick", action="store_true", help="use only one site and the linear response")
    options = parser.parse_args()
    split = pl.read_csv(options.suite / "split.csv", try_parse_dates=True).select("site", "test_start")
    readings = pl.read_parquet(options.suite / "readings.parquet").cast({"site": pl.String}).join(split, on="site")
    readings = readings.filter(pl.col("timestamp") < pl.col("test_start") + timedelta(days=TEST_DAYS))
    readings = readings.filter(site=readings["site"][0]) if options.quick else readings
    variance_by_site = dict(readings.group_by("site").agg(pl.col("power_kw").var()).rows())
    covariates = generate_covariates(readings)
    prices, noise = covariates.select("site", "timestamp", "price"), covariates.drop("price")

    training = readings.filter(pl.col("timestamp") < pl.col("test_start")).drop("test_start")
    run = commonwatt.train(training, sites=options.suite / "sites.csv", horizon="24h", **QUICK_TRAINING)
    clean = measure_errors(run, readings, variance_by_site)
    future, past = (noise.select("site", "timestamp", *noise.columns[first::2]) for first in (2, 3))
    ratios = measure_errors(run, readings, variance_by_site, future_covariates=future, past_covariates=past) / clean
    print_header("Covariates", "Squared error, first hour", "24 hours")
    print_row("Ten of noise", *(f"{ratio - 1:+.2%}" for ratio in ratios[:2]))

    print_header(
        "Response", "Extra squared error, first hour", "24 hours", "Removed, first hour", "24 hours", "Coverage"
    )
    for name, response in list(RESPONSES.items())[: 1 if options.quick else None]:
        changed = add_response(readings, prices, response)
        without_price = measure_errors(run, changed, variance_by_site)
        with_price = measure_errors(run, changed, variance_by_site, future_covariates=prices)
        extra = (without_price - clean)[:2]
        removed = (without_price - with_price)[:2] / extra
        print_row(name, *(f"{value:.0%}" for value in (*extra / clean[:2], *removed, with_price[2])))


if __name__ == "__main__":
    main()
