"""The `kvlink-sidecar` command."""

import asyncio
import faulthandler
import os
import sys

import click
from click.core import ParameterSource

from kvlink_sidecar.daemon import config, hints, process
from kvlink_sidecar.errors import StartupError
from kvlink_sidecar.observe import logs
from kvlink_sidecar.text import printable
from kvlink_sidecar.tls.credentials import Credentials


def _option(setting: config.Setting) -> click.Option:
    default = getattr(config.Settings(), setting.key)
    return click.Option(
        [setting.flag],
        metavar=setting.metavar,
        is_flag=setting.metavar is None,
        multiple=setting.repeatable,
        help=f"{setting.help} [default: {default}]" if default else setting.help,
    )


@click.command(
    params=[_option(setting) for setting in config.SETTINGS.values()],
    epilog="Each setting is also a KVLINK_* variable and a key of the config file. "
    "A flag wins over a variable, and a variable over the file.",
)
@click.option("--config", "path", metavar="FILE", help=f"[default: {config.DEFAULT_CONFIG}]")
@click.option("--check", is_flag=True, help="Validate the settings and exit.")
@click.version_option(package_name="kvlink")
@click.pass_context
def command(context: click.Context, /, path: str | None, check: bool, **flags: object) -> None:
    """Run this node's KVLink sidecar."""
    given = {
        key: value
        for key, value in flags.items()
        if context.get_parameter_source(key) is ParameterSource.COMMANDLINE
    }
    settings = config.load(given, os.environ, path)
    credentials = Credentials(settings.tls_dir) if settings.tls_dir else None
    if check:
        for warning in settings.warnings:
            click.echo(f"warning: {printable(warning)}", err=True)
        click.echo("the settings are valid")
        return
    logs.set_up(settings.log_format)
    faulthandler.enable()  # The watchdog's SIGABRT then shows where the loop hangs.
    asyncio.run(process.run(settings, credentials))


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or each peer that leaves adds a line.
    try:
        command(standalone_mode=False)
    except click.NoSuchOption as error:
        hint = hints.hint(error.option_name, [*config.SETTINGS, "config", "check"], hints.flag)
        sys.exit(f"kvlink-sidecar: unknown flag {error.option_name!r}; {hint}")
    except click.ClickException as error:
        sys.exit(f"kvlink-sidecar: {printable(error.format_message())}")
    except StartupError as error:
        sys.exit(f"kvlink-sidecar: {printable(str(error))}")
