"""The commands for service beside a PACS."""

import dataclasses
import json
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from demur.bundle.folder import Bundle
from demur.cli.options import BundleName, IllFrom, Out, Overwrite, TargetName, Unordered, given
from demur.system.console import NOTICE, count, say
from demur.system.errors import DemurError
from demur.system.extras import require

if TYPE_CHECKING:
    from demur.site.folder import Site

GROUP = typer.Typer(help="Run bundles beside a PACS: in shadow, then live, and watched.", no_args_is_help=True)
USERS = typer.Typer(help="The readers who may sign in to the page.", no_args_is_help=True)

Folder = Annotated[Path, Argument(metavar="DIR", help="The site's folder.")]
Which = Annotated[str | None, Option(help="Needed only if the site has several.")]
By = Annotated[str, Option(help="The person who answers for this. The ledger keeps the name.")]
Name = Annotated[str, Argument(metavar="NAME", help="The reader's name, which each of their reads carries.")]
SitePort = Annotated[
    int | None, Option(min=0, max=65535, help="The page's. By default 8044; 0 takes any that is free.")
]
MaxError = Annotated[float | None, Option(help="The share of accepted answers that may be wrong.")]
MaxMissed = Annotated[float | None, Option(help="The share of the ill that may be accepted as healthy.")]


def package(
    bundle: BundleName,
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- OPTION...]", help="Passed on to `monai-deploy package`.")
    ] = None,
    out: Out = None,
) -> None:
    """Write a MONAI Deploy app that holds all it needs, and have MONAI's packager build its image."""
    found = Bundle.find(bundle)
    from demur.apps.deploy.packaging import package_app

    raise typer.Exit(int(not package_app(found, out, arguments or [])))


def monitor(
    tables: Annotated[list[Path], Argument(metavar="TABLE...", help="Results in time order, labelled where audited.")],
    out: Out = None,
    max_error: MaxError = None,
    max_missed: MaxMissed = None,
    wrong: Annotated[str | None, Option(help="For grades, what counts as wrong: side, grade or far.")] = None,
    ill_from: IllFrom = None,
    unordered: Unordered = False,
    target: TargetName = "",
    overwrite: Overwrite = False,
) -> None:
    """Watch any model's audited answers for a broken promise: monitor.json and monitor.html. An alarm exits with 1."""
    from demur.workflows import monitoring

    promises = given(max_error=max_error, max_missed=max_missed, wrong=wrong)
    found = monitoring.monitor(tables, out, promises, ill_from, unordered, overwrite, target)
    raise typer.Exit(int(found.alarm is not None))


@GROUP.command()
def init(
    folder: Folder,
    bundle: Annotated[list[str] | None, Option(help="A shipped name, or a bundle's folder; repeatable.")] = None,
    more_bundles: Annotated[list[str] | None, Argument(hidden=True)] = None,
    dicom_port: Annotated[int | None, Option(min=0, max=65535, help="The node's. By default 11112.")] = None,
    port: SitePort = None,
    send_to: Annotated[str | None, Option(metavar="AET@HOST:PORT", help="The PACS that takes the reports.")] = None,
    product: Annotated[
        list[Path] | None, Option(help="A TOML file that describes a product which Demur does not run; repeatable.")
    ] = None,
    database: Annotated[str | None, Option(metavar="URL", help="An empty PostgreSQL database for the ledger.")] = None,
) -> None:
    """Make a site's folder: site.toml, an empty ledger, and a copy of each bundle."""
    require("site", "a site")
    if not (bundle or product):
        raise DemurError("say what the site serves, as in --bundle knee_kl, or --product product.toml")
    bundles = [Bundle.find(name) for name in (*(bundle or ()), *(more_bundles or ()))]
    from demur.site.folder import SETTINGS, create_site
    from demur.site.settings import read_toml

    tables = {"node": given(port=dicom_port), "page": given(port=port), "results": given(send_to=send_to)}
    create_site(folder, bundles, tables | given(database=database, products=list(map(read_toml, product or ()))))
    say(f"The site is in {folder}, with its settings in {folder / SETTINGS}. Start it with: demur site run {folder}")


@GROUP.command()
def run(
    folder: Folder,
    dicom_port: Annotated[int | None, Option(min=0, max=65535, help="In place of that in site.toml.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="The page's, in place of that in site.toml.")] = None,
) -> None:
    """Receive studies, report them, and serve the worklist, until stopped."""
    site = _open(folder)
    from demur.site.serving import serve

    ports = {"node": given(port=dicom_port), "page": given(port=port)}
    tables = {name: getattr(site.settings, name).model_copy(update=own) for name, own in ports.items()}
    serve(dataclasses.replace(site, settings=site.settings.model_copy(update=tables)))


@GROUP.command()
def status(folder: Folder, as_json: Annotated[bool, Option("--json", help="For a program to read.")] = False) -> None:
    """Show each bundle's state, how many more reads it needs, and what awaits a reader or the PACS."""
    site = _open(folder)
    from demur.site.status import status_lines, status_of

    found = status_of(site)
    print(json.dumps(dataclasses.asdict(found), indent=2) if as_json else "\n".join(status_lines(found)))


@GROUP.command("import")
def import_table(
    folder: Folder,
    table: Annotated[Path, Argument(help="With accession, a column for each target, and perhaps side and reader.")],
    blind: Annotated[
        bool | None, Option("--blind/--not-blind", help="Whether the model's results were out of the readers' view.")
    ] = None,
    reader: Annotated[str, Option(help="Who read the rows that name nobody.")] = "",
    replace: Annotated[bool, Option("--replace", help="Let a row correct a read that is in the ledger.")] = False,
    bundle: Which = None,
) -> None:
    """Take reads from a RIS export, by accession number."""
    site = _open(folder)
    if blind is None:
        raise DemurError(
            "say whether the readers could see the model's results: --blind if not, and otherwise --not-blind. Only "
            "blind reads can calibrate or audit"
        )
    from demur.site.importing import import_reads

    done = import_reads(site, site.chosen(bundle), table, reader, blind, replace)
    say(
        f"Imported {count(done.new, 'read')}. Already in the ledger: {done.unchanged:,}. Rows with no reported study "
        f"here: {done.unmatched:,}."
    )


@GROUP.command()
def results(
    folder: Folder,
    table: Annotated[Path, Argument(help="With accession, score or prediction, and perhaps side and patient.")],
    bundle: Annotated[str | None, Option(help="The product's name. Needed only if the site has several.")] = None,
) -> None:
    """Take the results of a product that Demur does not run, by accession number."""
    site = _open(folder)
    names = [each.name for each in site.settings.products]
    if (product := site.product(bundle or (names[0] if len(names) == 1 else ""))) is None:
        raise DemurError(f"say which product with --bundle; site.toml has {', '.join(names) or 'no [[products]]'}")
    from demur.site.importing import import_results

    done = import_results(site, product, table)
    say(
        f"Imported {count(done.new, 'result')}. Of those, awaiting their images: {done.unmatched:,}. Already in the "
        f"ledger: {done.unchanged:,}."
    )


@GROUP.command()
def export(
    folder: Folder,
    out: Out = None,
    present: Annotated[bool, Option("--present", help="Only the studies of the present calibration.")] = False,
    bundle: Which = None,
) -> None:
    """Write the ledger's answers, outcomes and reads as Demur's usual tables, and the access log."""
    site = _open(folder)
    from demur.site import exporting

    place, studies = exporting.export(site, site.chosen(bundle), out, present)
    say(f"The tables are in {place}. Studies: {studies:,}")


@GROUP.command()
def commission(
    folder: Folder,
    by: By,
    max_error: MaxError = None,
    max_missed: MaxMissed = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be promised, and change nothing.")] = False,
    bundle: Which = None,
) -> None:
    """Adapt a bundle to the blind reads, certify it on them, write the record, and go live."""
    site = _open(folder)
    from demur.site import commissioning
    from demur.site.accounts import checked_name
    from demur.uncertainty.statement import statement

    name, promises = site.chosen(bundle), given(max_error=max_error, max_missed=max_missed)
    calibration, record = commissioning.commission(site, name, checked_name(by), promises, dry_run)
    ending = f"{name} is live. The record is {record}" if record else "Nothing was changed."
    say("\n".join([*statement(calibration), ending, NOTICE]))


@GROUP.command()
def suspend(
    folder: Folder,
    by: By,
    reason: Annotated[str, Option(help="Why, for the ledger.")],
    since: Annotated[
        datetime | None, Option(help="Recall what it has accepted since then. By default, 30 days.")
    ] = None,
    bundle: Which = None,
) -> None:
    """Take a live bundle out of service, as an alarm does: its results are recalled, and people read every study."""
    site = _open(folder)
    from demur.site import audits
    from demur.site.accounts import checked_name
    from demur.site.spool import DAY

    start = since.timestamp() if since else time.time() - audits.DAYS_RECALLED * DAY
    recalled = audits.suspend(site, site.chosen(bundle), checked_name(by), reason, start)
    say(f"{site.chosen(bundle)} is suspended, until it is commissioned on new blind reads. {recalled}")


@GROUP.command()
def resume(folder: Folder, by: By, bundle: Which = None) -> None:
    """Put a bundle back into service that was suspended only because the ledger was restored from a backup."""
    site = _open(folder)
    from demur.site import restoring
    from demur.site.accounts import checked_name

    restoring.resume(site, site.chosen(bundle), checked_name(by))
    say(f"{site.chosen(bundle)} is live again.")


@GROUP.command()
def backup(folder: Folder, out: Annotated[Path, Option(help="The file to write.")]) -> None:
    """Copy the ledger as of one moment, even while the site runs."""
    _open(folder).ledger.back_up(out)
    say(f"The ledger is copied to {out}. It holds patients' names and numbers.")


@GROUP.command()
def move(
    folder: Folder,
    to: Annotated[str, Option(metavar="URL", help="An empty database, as in postgresql://demur@db.example.org/demur.")],
) -> None:
    """Move the ledger of a site that is stopped to PostgreSQL, so that several nodes can share it."""
    site = _open(folder, in_its_file=True)
    from demur.site import restoring

    say(f"The ledger is now in {restoring.move(site, to)}, and site.toml says so.")


@GROUP.command()
def demo(
    folder: Annotated[Path | None, Argument(metavar="[DIR]", help="By default, a new folder under runs/.")] = None,
    bundle: Annotated[str, Option(help="A bundle that grades knees.")] = "knee_kl",
    port: SitePort = None,
    stay: Annotated[bool, Option("--stay/--exit", help="Whether the page is served on after the play.")] = True,
) -> None:
    """Play synthetic knees into a new site: shadow, commissioning, an alarm, and a worklist to try."""
    require("site", "a site")
    found = Bundle.find(bundle)
    from demur.site.demo import demo_site, play_demo
    from demur.site.serving import serve

    serve(demo_site(folder, found, given(port=port)), play_demo, stay)


@USERS.command()
def add(folder: Folder, name: Name) -> None:
    """Make an account, or give one a new password. It is asked for, or else read from standard input."""
    site = _open(folder)
    from demur.site.accounts import set_password

    if sys.stdin.isatty():
        password = typer.prompt("Password", hide_input=True, confirmation_prompt=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    set_password(site.ledger, name, password)
    say(f"{name} can sign in. From now on, every reader must.")


@USERS.command()
def remove(folder: Folder, name: Name) -> None:
    """Remove an account, and end its sessions. Its reads stay."""
    site = _open(folder)
    from demur.site.accounts import remove_account

    remove_account(site.ledger, name)
    say(f"{name} can no longer sign in.")


@USERS.command("list")
def list_users(folder: Folder) -> None:
    """List the accounts."""
    site = _open(folder)
    from demur.site.accounts import account_names

    for name in account_names(site.ledger):
        print(name)


def _open(folder: Path, in_its_file: bool = False) -> "Site":
    require("site", "a site")
    from demur.site.folder import Site
    from demur.site.restoring import notice_restore

    notice_restore(site := Site.open(folder, in_its_file))
    return site


GROUP.add_typer(USERS, name="user")
COMMANDS = (package, monitor)
