"""The command line. Commands parse, call and print; they import slow libraries only when they run."""

import gc
import os
import sys

import typer

from commonwatt.cli import (
    audit,
    compare,
    coordinator,
    demo,
    export,
    forecast,
    inspect,
    report,
    rollback,
    score,
    serve,
    site,
    study,
    train,
)
from commonwatt.cli.logs import configure_logging
from commonwatt.core.garbage_collection import RELAXED_THRESHOLD
from commonwatt.errors import CommonwattError

app = typer.Typer(
    help="Train one forecaster across feeders and rooftops while every reading stays at its site.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    demo.demo,
    inspect.inspect,
    train.train,
    rollback.rollback,
    forecast.forecast,
    forecast.backtest,
    forecast.nowcast,
    score.score,
    compare.compare,
    report.report,
    audit.audit,
    study.study,
    serve.serve,
    export.export,
):
    app.command()(_command)
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(site.app, name="site")

_PACKAGES_BY_EXTRA = {
    "flower": ("flwr",),
    "serve": ("fastapi", "starlette", "uvicorn", "prometheus_client"),
    "mqtt": ("paho",),
    "onnx": ("onnx", "onnxruntime"),
    "baselines": ("lightgbm", "sklearn"),
}


def main() -> None:
    gc.set_threshold(RELAXED_THRESHOLD)  # Collections during imports would take 10% of a short command's time.
    # Sites already run one thread per core. XLA's own threads would add a sixth to the CPU time of a refit.
    os.environ.setdefault("PJRT_NPROC", "1")
    configure_logging()
    try:
        app()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        extra = next((extra for extra, packages in _PACKAGES_BY_EXTRA.items() if package in packages), None)
        if extra is None:
            raise
        sys.exit(f'Error: This command needs the extra "{extra}"; in the checkout, run: pip install ".[{extra}]"')
    except CommonwattError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}; check the path, its permissions and the free disk space.")
    finally:
        gc.freeze()  # Spares the interpreter's exit from traversing every object of the imported modules.
