import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from clinic import need, wait_for
from demur.site.commissioning import commission
from demur.site.folder import Site
from demur.site.restoring import move
from ward import Ward, free_port, new_site, write_bundle

LEDGERS = ["sqlite", pytest.param("postgres", marks=pytest.mark.external)]


@pytest.fixture(scope="session")
def band(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundles") / "band")


@pytest.fixture(scope="session")
def postgres():
    """A server of the tests' own, on the loopback. Gives the URL of a new, empty database at each call."""
    import psycopg

    programs = max((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)
    need(programs, "PostgreSQL")
    user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:  # since pytest's own is closed to other users
        shutil.chown(folder, user or os.getuid())
        creating = [programs / "initdb", folder, "--username=demur", "--auth=trust", "--no-sync", "--locale=C.UTF-8"]
        subprocess.run(creating, user=user, cwd=folder, check=True, capture_output=True)
        port, numbers = str(free_port()), itertools.count()
        serving = [programs / "postgres", "-D", folder, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with subprocess.Popen(serving, user=user, cwd=folder, stderr=subprocess.DEVNULL) as server:

            def new_database():
                name, address = f"site{next(numbers)}", f"postgresql://demur@127.0.0.1:{port}"
                with psycopg.connect(f"{address}/postgres", autocommit=True) as connection:
                    connection.execute(f"CREATE DATABASE {name}")
                return f"{address}/{name}"

            try:
                asking = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port]
                wait_for(lambda: subprocess.run(asking, check=False).returncode == 0)
                yield new_database
            finally:
                server.send_signal(signal.SIGQUIT)


@pytest.fixture(params=LEDGERS)
def database(request):
    """The setting of that name, for each kind of ledger."""
    return request.getfixturevalue("postgres")() if request.param == "postgres" else ""


@pytest.fixture
def ward(band, database, tmp_path):
    """A new site, in shadow."""
    site = new_site(tmp_path / "site", [band], database=database)
    yield Ward(site)
    site.ledger.close()


@pytest.fixture(scope="session")
def commissioned(band, tmp_path_factory):
    audit = {"reads_to_commission": 80, "share": 0.5, "share_after_warning": 0.9}
    site = new_site(tmp_path_factory.mktemp("commissioned") / "site", [band], audit=audit)
    (site.root / "secret.key").write_text("so that every run draws the same studies")
    ward = Ward(site)
    ward.receive_usual("shadow", 90)
    ward.read(ward.reports())
    commission(site, "band", "Dr Head", {})
    site.ledger.close()
    return site.root


@pytest.fixture
def live(commissioned, tmp_path):
    """A site that has just gone live, on 90 blind reads. It audits half of its studies."""
    return Ward(Site.open(shutil.copytree(commissioned, tmp_path / "site")))


@pytest.fixture
def live_anywhere(live, database):
    """The same, with each kind of ledger."""
    if database:
        move(live.site, database)
    site = Site.open(live.site.root)
    yield Ward(site)
    site.ledger.close()
