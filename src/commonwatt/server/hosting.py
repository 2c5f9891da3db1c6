"""Startup and shutdown of the service: access checks, the listening socket, the database and Uvicorn."""

import copy
import logging
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import uvicorn
from threadpoolctl import threadpool_limits

from commonwatt.core.clock import Clock
from commonwatt.core.sockets import create_listening_socket, is_loopback
from commonwatt.core.storage import resolve_committed_directory
from commonwatt.errors import SettingsError
from commonwatt.readings.database.store import ReadingsStore
from commonwatt.server.api import create_app
from commonwatt.server.forecast_refresher import ForecastRefresher
from commonwatt.server.neighborhood import Neighborhood
from commonwatt.server.routine.jobs import Routine, catch_up_before_writes
from commonwatt.server.run_loader import RunLoader
from commonwatt.server.service import ForecastService
from commonwatt.server.stream_conversion import read_streams_from_files
from commonwatt.settings.deployment import MembershipOptions
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.mqtt import MqttSettings
from commonwatt.settings.routine import RoutineSettings
from commonwatt.training.simulation import train

log = logging.getLogger("commonwatt")

_MIN_TOKEN_LENGTH = 16
_MAX_CONNECTIONS = 256
_SHUTDOWN_TIMEOUT_S = 10
_PARTS_PER_TRANSACTION = 100


def run_server(
    run_directory: Path,
    readings: Sequence[str],
    *,
    host: str,
    port: int,
    database: Path | None,
    token: str | None,
    certificate: Path | None,
    on_listening: Callable[[str], None],
    exchange: ExchangeSettings | None = None,
    membership: MembershipOptions | None = None,
    routine_settings: RoutineSettings | None = None,
    mqtt_settings: MqttSettings | None = None,
    **input_options: Any,
) -> None:
    """Serve the run in `run_directory` until interrupted.

    The files in `readings` are stored first. `on_listening` gets the startup message.
    """
    _check_access(host, token, certificate)
    listener = create_listening_socket(host, port, SettingsError, "give another --port or --host")
    routine_settings = routine_settings or RoutineSettings.from_values()
    with (
        listener,
        threadpool_limits(1),  # The service's threads occupy the cores, and its matrices are small.
        open_service(
            run_directory, readings, database, exchange, membership, routine_settings, **input_options
        ) as service,
    ):
        refresher, routine = ForecastRefresher(service), Routine(service, routine_settings)
        mqtt_context = _prepare_mqtt(mqtt_settings, service)
        config = uvicorn.Config(
            create_app(refresher, token),
            log_level="warning",
            server_header=False,
            ws="none",
            limit_concurrency=_MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_S,
            ssl_certfile=certificate,
        )
        try:
            config.load()
        except OSError as error:
            raise SettingsError(
                f"Cannot use the certificate {certificate} ({error}); give one PEM file with the key and the chain."
            ) from None
        address = f"[{host}]" if ":" in host else host
        url = f"http{'s' * bool(certificate)}://{address}:{listener.getsockname()[1]}"
        on_listening(f"Serving {run_directory} on {url} with its readings in {service.store.path}; stop with Ctrl+C.")
        # Uvicorn re-raises the signal after shutdown. Turning it into KeyboardInterrupt lets the database close.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with refresher.run_in_background(), routine.run_in_background(), mqtt_context, suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


@contextmanager
def open_service(
    run_directory: Path,
    readings: Sequence[str],
    database: Path | None,
    exchange: ExchangeSettings | None,
    membership: MembershipOptions | None,
    routine_settings: RoutineSettings | None = None,
    clock: Clock = time.time,
    **input_options: Any,
) -> Iterator[ForecastService]:
    """Store the files in `readings`, and yield the service. With `membership`, it takes part in that federation.

    With `routine_settings`, the forecasts that were missed are issued before the files are stored.
    """
    exchange = exchange or ExchangeSettings.from_values()
    database_path = _resolve_database_path(run_directory, database)
    if membership and readings and not resolve_committed_directory(run_directory).exists():
        log.warning(f"There is no run in {run_directory}, so the sites train alone until the coordinator's next run.")
        train(readings, run_directory, mode="local", **input_options)
    run_loader = RunLoader(run_directory, **input_options)
    with closing(ReadingsStore(database_path, clock)) as store:
        run_loader.attach_store(store)
        service = None if membership else ForecastService(run_loader, store, Neighborhood(run_loader, store, exchange))
        if service and routine_settings:
            catch_up_before_writes(service, routine_settings)
        if readings:
            _store_files(readings, run_loader, store)
        if service:
            yield service
            return
        assert membership
        from commonwatt.server.participation import open_federation_client  # Needs the extra `flower`.

        with (
            open_federation_client(run_directory, run_loader, store, exchange, membership) as client,
            client.run_in_background(),
        ):
            yield ForecastService(run_loader, store, client.neighborhood, client)


def _prepare_mqtt(settings: MqttSettings | None, service: ForecastService) -> AbstractContextManager[None]:
    """Validate `settings`, and return a context in which the client runs."""
    if settings is None:
        return nullcontext()
    from commonwatt.server.mqtt.connection import MqttConnection  # Needs the extra `mqtt`.

    return MqttConnection(settings, service).run_in_background()


def _store_files(readings: Sequence[str], run_loader: RunLoader, store: ReadingsStore) -> None:
    sources = [source for source in readings if Path(source).expanduser().resolve() != store.path.resolve()]
    revision = store.get_total_revision()
    file_streams = read_streams_from_files(sources, copy.copy(run_loader.get_latest().builder))
    overridden_count = 0
    while parts := list(islice(file_streams, _PARTS_PER_TRANSACTION)):
        overridden_count += store.add_from_files(*parts)
    if overridden_count:
        log.warning(
            f"Requests deleted or corrected {overridden_count:,} of the files' values, so these are not used; "
            "post them if they should apply."
        )
    run_loader.update_sites(store.get_revisions(revision).keys())


def _check_access(host: str, token: str | None, certificate: Path | None) -> None:
    remedy = "set COMMONWATT_TOKEN or give --token-file, with a secret such as `openssl rand -hex 16` prints"
    if token is not None and not re.fullmatch(f"[!-~]{{{_MIN_TOKEN_LENGTH},}}", token):
        raise SettingsError(f"A token needs {_MIN_TOKEN_LENGTH} or more ASCII characters and no spaces; {remedy}.")
    if not is_loopback(host):
        if token is None:
            raise SettingsError(f"Other machines could reach --host {host}, so the service needs a token; {remedy}.")
        if certificate is None:
            log.warning("Without --certificate or a TLS proxy, the token and the readings are sent unencrypted.")


def _resolve_database_path(run_directory: Path, database: Path | None) -> Path:
    resolved_directory = run_directory.resolve()
    if database and database.resolve().is_relative_to(resolved_directory):
        raise SettingsError(
            f"--database {database} is inside {run_directory}, which retraining replaces; give a path outside it."
        )
    return database or resolved_directory.with_name(f"{resolved_directory.name}.sqlite")
