"""The `site` commands: `join` and `roster`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from commonwatt.cli.logs import enable_log_timestamps
from commonwatt.cli.options import with_options
from commonwatt.core.text import sanitize_terminal_text
from commonwatt.settings.deployment import ConnectionSettings
from commonwatt.settings.inputs import InputSettings
from commonwatt.settings.members import MemberSettings
from commonwatt.settings.privacy import SitePolicy

app = typer.Typer(
    help="Take part in a federation across machines.",
    no_args_is_help=True,
    callback=enable_log_timestamps,
)

InvitationArgument = Annotated[Path, typer.Argument(help="The file from coordinator invite.")]


@app.command()
@with_options(ConnectionSettings, SitePolicy, MemberSettings, InputSettings)
def join(
    invite: InvitationArgument,
    readings: Annotated[list[str], typer.Argument(help="Files, directories or globs, of one site or many.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="The output directory.")],
    state: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The privacy ledger's directory. By default in XDG_STATE_HOME.")
    ] = None,
    **options: Any,
) -> None:
    """Take part in one run, then exit with each site's own model. After a crash the same command rejoins."""
    connection_settings = ConnectionSettings.from_values(**ConnectionSettings.pop_fields(options))
    policy = SitePolicy.from_values(**SitePolicy.pop_fields(options))
    member = options.pop("member", None)
    input_settings = InputSettings.from_values(**options)
    from commonwatt.members.loading import MemberLoader
    from commonwatt.site.client_session import open_client_session

    member_loader = MemberLoader(member)
    with open_client_session(invite, connection_settings) as session:
        # Imported last, so that an invalid invitation fails before these slow imports.
        from commonwatt.cli.training_output import print_member_weights, print_run_summary
        from commonwatt.evaluation.verdict import build_validation_verdict
        from commonwatt.training import deployed_site

        run, ledger_summary = deployed_site.join_federation(
            session, readings, out, input_settings, policy, state, member_loader.resolve_names()
        )
    print_run_summary(run, out)
    if run.summary.privacy:
        typer.echo(ledger_summary)
    for name, model in run.sites.items():
        prefix = f"{sanitize_terminal_text(name)}: " if len(run.sites) > 1 else ""
        typer.echo(f"{prefix}{build_validation_verdict(model.scores, run.summary.kept_round)}")
    print_member_weights(run, readings, member_loader)


@app.command()
@with_options(ConnectionSettings)
def roster(invite: InvitationArgument, **options: Any) -> None:
    """Put this site's key on the roster and show its fingerprint, to compare with the other sites. Sends no update."""
    from commonwatt.privacy.signing import compute_fingerprint, format_roster
    from commonwatt.site.client_session import open_client_session

    with open_client_session(invite, ConnectionSettings.from_values(**options)) as session:
        entries = session.enroll().roster
    typer.echo(f"Sites: {format_roster(entries)}\nFingerprint: {compute_fingerprint(entries)}")
    typer.echo("Once every site has joined and sees this fingerprint, pin it with site join --roster.")
