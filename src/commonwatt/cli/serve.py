"""The `serve` command."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from commonwatt.cli.logs import enable_log_timestamps
from commonwatt.cli.options import RunDirectoryArgument, with_options
from commonwatt.errors import SettingsError
from commonwatt.settings.base import format_option_name
from commonwatt.settings.deployment import ConnectionSettings, MembershipOptions
from commonwatt.settings.exchange import ExchangeSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.members import MemberSettings
from commonwatt.settings.mqtt import load_mqtt_settings
from commonwatt.settings.privacy import SitePolicy
from commonwatt.settings.routine import RoutineSettings


@with_options(RoutineSettings, ExchangeSettings, SitePolicy, MemberSettings, InputSettings)
def serve(
    run: RunDirectoryArgument,
    readings: Annotated[
        list[str] | None, typer.Argument(help="Files, directories or globs with history to store before serving.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address but loopback needs a token.")] = "127.0.0.1",
    database: Annotated[
        Path | None, typer.Option(help="The SQLite file for the readings. By default, RUN.sqlite.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="A file with the token that clients must send; or set COMMONWATT_TOKEN.")
    ] = None,
    certificate: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM file of key and chain.")] = None,
    mqtt: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A TOML file that names an MQTT broker, for readings and forecasts."),
    ] = None,
    invite: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Take part in this federation's training runs and, with --exchange, its exchange."
        ),
    ] = None,
    key: Annotated[Path | None, typer.Option(help="With --invite: the private key file. By default FILE.key.")] = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="With --invite: the coordinator. By default, the invitation's."),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="With --invite: the ledgers' directory. By default in XDG_STATE_HOME."),
    ] = None,
    **options: Any,
) -> None:
    """Accept readings and serve forecasts over HTTP, alone or as a long-running participant of a federation."""
    exchange = ExchangeSettings.from_values(**ExchangeSettings.pop_fields(options))
    routine_settings = RoutineSettings.from_values(**RoutineSettings.pop_fields(options))
    policy_values, membership = SitePolicy.pop_fields(options), None
    mqtt_settings = load_mqtt_settings(mqtt) if mqtt else None
    if invite or mqtt or routine_settings.retrain_every:
        enable_log_timestamps()
    if invite:
        connection = ConnectionSettings.from_values(key=key, address=address)
        membership = MembershipOptions(invite, connection, SitePolicy.from_values(**policy_values), state)
    elif names := [
        name
        for name, value in {"key": key, "address": address, "state": state, **policy_values}.items()
        if value is not None
    ]:
        raise SettingsError(f"{format_option_name(names[0])} applies only in a federation; add --invite or remove it.")
    from commonwatt.server import hosting

    token = token_file.read_text("utf-8-sig", "replace").strip() if token_file else os.environ.get("COMMONWATT_TOKEN")
    hosting.run_server(
        run,
        readings or [],
        host=host,
        port=port,
        database=database,
        token=token,
        certificate=certificate,
        on_listening=typer.echo,
        exchange=exchange,
        membership=membership,
        routine_settings=routine_settings,
        mqtt_settings=mqtt_settings,
        **options,
    )
