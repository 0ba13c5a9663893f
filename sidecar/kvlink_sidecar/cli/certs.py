"""`kvlink certs`: a CA and node certificates, for fleets that have no other source of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import click

from kvlink_sidecar.text import printable

FOLDER = click.Path(file_okay=False, readable=False, path_type=Path)
DAYS = click.IntRange(1, 36500)


@click.group()
def certs() -> None:
    """Make certificates for mutual TLS. Needs no sidecar."""


@certs.command()
@click.argument("folder", type=FOLDER)
@click.option("--days", type=DAYS, default=3650, show_default=True, help="The CA's lifetime.")
def init(folder: Path, days: int) -> None:
    """Make a CA in FOLDER. Whoever has its ca.key can make members, so keep it off the nodes."""
    from kvlink_sidecar.tls import authority  # Other commands start sooner without it.

    with _explaining():
        expiry = authority.create(folder, timedelta(days))
    click.echo(printable(f"made a CA in {folder}, good until {expiry:%F}"))


@certs.command()
@click.argument("folder", type=FOLDER)
@click.option("--ca", type=FOLDER, required=True, help="The folder from `kvlink certs init`.")
@click.option("--name", default="kvlink", show_default=True, help="The subject, for people.")
@click.option("--days", type=DAYS, default=365, show_default=True, help="At most the CA's.")
def issue(folder: Path, ca: Path, name: str, days: int) -> None:
    """Write ca.crt, tls.crt and tls.key to FOLDER, for --tls-dir. Run it again to renew them."""
    from kvlink_sidecar.tls import authority

    if not 0 < len(name.encode(errors="replace")) <= 64:
        raise click.BadParameter("expected 1 to 64 bytes", param_hint="--name")
    with _explaining():
        expiry = authority.issue(ca, folder, name, timedelta(days))
    click.echo(printable(f"issued a certificate in {folder}, good until {expiry:%F}"))


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise click.ClickException(printable(f"{error.filename}: {error.strerror}")) from None
    except ValueError as error:
        raise click.ClickException(printable(str(error))) from None
