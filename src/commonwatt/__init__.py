"""Federated load and PV forecasting: one shared forecaster, every reading stays at its site."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from commonwatt.errors import CommonwattError as CommonwattError
    from commonwatt.evaluation.comparison import compare as compare
    from commonwatt.evaluation.scoring import score as score
    from commonwatt.forecasting import backtest as backtest
    from commonwatt.forecasting import forecast as forecast
    from commonwatt.forecasting import nowcast as nowcast
    from commonwatt.forecasting.emhass import forecast_emhass as forecast_emhass
    from commonwatt.forecasting.live_forecaster import LiveForecaster as LiveForecaster
    from commonwatt.reporting.forecast_plot import plot as plot
    from commonwatt.reporting.report import report as report
    from commonwatt.training.run import Run as Run
    from commonwatt.training.run import rollback as rollback
    from commonwatt.training.simulation import train as train

# Imported on first use, so that `commonwatt --help` does not wait for JAX.
_MODULE_BY_NAME = {
    "CommonwattError": "errors",
    "LiveForecaster": "forecasting.live_forecaster",
    "Run": "training.run",
    "backtest": "forecasting",
    "compare": "evaluation.comparison",
    "forecast": "forecasting",
    "forecast_emhass": "forecasting.emhass",
    "nowcast": "forecasting",
    "plot": "reporting.forecast_plot",
    "report": "reporting.report",
    "rollback": "training.run",
    "score": "evaluation.scoring",
    "train": "training.simulation",
}
__all__ = sorted(_MODULE_BY_NAME)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'commonwatt' has no attribute {name!r}")
    return getattr(import_module(f"commonwatt.{_MODULE_BY_NAME[name]}"), name)
