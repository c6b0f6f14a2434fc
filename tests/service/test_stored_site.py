"""The settings and the ledger: what they refuse, and that those of a release keep opening."""

import json
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import select

from demur.bundle.folder import Bundle
from demur.site import ledger as ledger_module
from demur.site.accounts import set_password, sign_in
from demur.site.commissioning import blind_reads, labelled_outputs
from demur.site.folder import Site, enter_new_bundles
from demur.site.ledger import MIGRATIONS, SCHEMA_VERSION
from demur.site.pages import opened_study
from demur.site.schema import Base, Change, Report
from demur.site.service import refuse_open_doors
from demur.site.settings import load_settings
from demur.system.errors import DemurError
from samples import STORED, run_cli
from ward import Ward, image, new_site

LATER_MIGRATION = """
import sqlalchemy as sa
from alembic import op
revision, down_revision = "9000", "{head}"
def upgrade():
    op.add_column("studies", sa.Column("ward", sa.String()))
    {then}
"""


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()


@pytest.fixture
def stored(tmp_path):
    """The site of the first release that had one. Its bundle is another stored one."""
    folder = shutil.copytree(STORED / "site_1", tmp_path / "stored")
    Bundle(STORED / "bone_exported_3").copy_to(folder / "bundles/bone_exported_3")
    return folder


def test_the_migrations_make_the_schema_that_the_code_uses(ward):
    assert ScriptDirectory(str(MIGRATIONS)).get_current_head() == SCHEMA_VERSION
    with ward.site.ledger.reading() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


def test_a_stored_site_opens_whole(stored, tmp_path, capsys):
    assert run_cli("site", "status", stored, "--json") == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["studies"], status["undelivered"], status["bundles"][0]["blind_reads"]) == (3, 3, 2)
    assert run_cli("site", "export", stored, "--out", tmp_path / "tables") == 0
    assert (tmp_path / "tables/outcomes.csv").read_text().splitlines()[1:] != []
    assert (tmp_path / "tables/reads.csv").read_text().count("Dr Ames") == 2 * 3

    site = Site.open(stored)
    assert str(site.settings.results.send_to) == "PACS@127.0.0.1:4242"
    assert sign_in(site.ledger, "Dr Ames", "a stored password")
    with site.ledger.reading() as session:
        outputs = labelled_outputs(site, blind_reads(session, session.get(Change, 1)).reports)
    assert [output.case.labels["fracture"] for output in outputs] == [0, 1]


def test_a_stored_site_that_was_live_and_had_an_alarm_gives_its_status_and_its_tables(tmp_path, capsys):
    stored, site = STORED / "site_alarmed_1", shutil.copytree(STORED / "site_alarmed_1/site", tmp_path / "site")
    assert run_cli("site", "status", site, "--json") == 0
    now, then = json.loads(capsys.readouterr().out), json.loads((stored / "status.json").read_text())
    assert all(now[key] == then[key] for key in ("studies", "waiting", "delivered", "undelivered"))
    (now,), (then,) = now["bundles"], then["bundles"]
    assert all(now[key] == then[key] for key in then.keys() - {"watches", "history", "next_step"})
    assert all(pytest.approx(watch) in now["watches"] for watch in then["watches"])
    for new, old in zip(now["history"], then["history"], strict=True):
        assert new | {"at": ""} == old | {"at": ""}  # times are shown in the local zone

    assert run_cli("site", "export", site, "--out", tmp_path / "export") == 0
    for path in (stored / "export").iterdir():
        new = pd.read_csv(tmp_path / "export" / path.name).replace(str(site), "/data/site", regex=True)
        old = pd.read_csv(path).drop(columns="time", errors="ignore")
        pd.testing.assert_frame_equal(new[list(old)], old, obj=path.name)


@pytest.mark.slow
def test_a_stored_site_goes_on_with_its_worklist_and_with_new_studies(tmp_path):
    ward = Ward(Site.open(shutil.copytree(STORED / "site_alarmed_1/site", tmp_path / "site")))
    with ward.site.ledger.reading() as session:
        shown = [opened_study(session, ward.site, report) for report in session.scalars(select(Report))]
    assert sum(study["to_read"] for study in shown) == 17 and sum("verdict" in study["view"] for study in shown) == 108
    ward.read([report for report in ward.reports() if report.to_read], label=0)
    recalled = [report.uid for report in ward.reports() if report.recalled]
    ward.deliver()
    ward.receive(image("next"))
    assert len(ward.outbox()) == len(recalled) + 1 > 1  # that release left them standing in the PACS
    assert (ward.status.to_read, ward.status.blind_reads, ward.reports("next")[0].validated) == (1, 3, "void")


def test_a_stored_site_around_a_product_goes_on_where_it_was(tmp_path):
    ward = Ward(Site.open(shutil.copytree(STORED / "site_product_2/site", tmp_path / "site")))
    enter_new_bundles(ward.site.ledger, ward.site.root, ward.site.settings)
    assert ward.site.noted_progress() == ward.site.progress() and len(ward.status.history) == 1
    ward.receive(image("early"), image("moved"))
    assert [(r.study.accession, r.outcome, r.audit_label) for r in ward.reports()] == [
        ("ill", "finding", 1),
        ("moved", "ungradable", None),
        ("early", "unsure", None),
    ]
    assert len(ward.outbox("pacs")) == 3 and sign_in(ward.site.ledger, "Dr Ames", "a stored password")


@pytest.mark.parametrize("fails", [False, True])
def test_an_upgrade_keeps_a_copy_and_is_whole_or_not_at_all(fails, stored, tmp_path, monkeypatch):
    Site.open(stored).ledger.close()
    later = shutil.copytree(MIGRATIONS, tmp_path / "migrations")
    then = "raise OSError('the power failed')" if fails else ""
    (later / "versions/v9000.py").write_text(LATER_MIGRATION.format(head=SCHEMA_VERSION, then=then))
    monkeypatch.setattr(ledger_module, "MIGRATIONS", later)
    monkeypatch.setattr(ledger_module, "SCHEMA_VERSION", "9000")
    path = stored / "ledger.sqlite"
    if fails:
        with pytest.raises(OSError, match="power"):
            Site.open(stored)
    else:
        Site.open(stored).ledger.close()
    assert query(path, "SELECT count(*) FROM pragma_table_info('studies') WHERE name = 'ward'") == [(int(not fails),)]
    assert (
        query(path, "SELECT count(*) FROM studies")
        == query(stored / f"ledger.{SCHEMA_VERSION}.sqlite", "SELECT count(*) FROM studies")
        == [(3,)]
    )


def test_a_later_or_damaged_ledger_is_refused_with_the_way_out(stored, capsys):
    query(stored / "ledger.sqlite", "UPDATE alembic_version SET version_num = '9000'")
    assert run_cli("site", "status", stored) == 2 and "upgrade Demur" in capsys.readouterr().err
    other = shutil.copytree(stored, stored.with_name("other"), ignore=shutil.ignore_patterns("ledger*"))
    (other / "ledger.sqlite").write_text("not a ledger" * 100)
    assert run_cli("site", "status", other) == 2 and "restore it from a backup" in capsys.readouterr().err
    (other / "ledger.sqlite").write_text("")
    assert run_cli("site", "status", other) == 2 and "is empty, though the site is not new" in capsys.readouterr().err


def test_a_backup_has_what_was_committed_and_nothing_that_was_not(ward, tmp_path):
    ward.receive(image("a"))
    with ward.site.ledger.writing() as session:
        session.connection().exec_driver_sql("UPDATE studies SET accession = 'half done'")
        assert run_cli("site", "backup", ward.site.root, "--out", tmp_path / "copy.sqlite") == 0
    assert query(tmp_path / "copy.sqlite", "SELECT accession FROM studies") == [("a",)]
    assert run_cli("site", "backup", ward.site.root, "--out", tmp_path / "copy.sqlite") == 2


def test_a_new_site_listens_on_the_loopback_and_explains_every_setting(band, tmp_path):
    options = (
        "--bundle",
        band.root,
        STORED / "bone_exported_3",
        "--dicom-port",
        104,
        "--send-to",
        "PACS@pacs.local:4242",
    )
    assert run_cli("site", "init", tmp_path / "site", *options) == 0
    settings, lines = load_settings(tmp_path / "site/site.toml"), (tmp_path / "site/site.toml").read_text().splitlines()
    assert (settings.node.title, settings.node.host, settings.page.host) == ("DEMUR", "127.0.0.1", "127.0.0.1")
    assert (settings.node.port, settings.results.send_to.host, len(settings.bundles)) == (104, "pacs.local", 2)
    assert settings.node.quiet_seconds <= 30
    assert all(
        lines[n - 1].startswith("# ") and "None" not in lines[n - 1] for n, line in enumerate(lines) if " = " in line
    )
    assert run_cli("site", "init", tmp_path / "site", *options) == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[node]\nprot = 104", "node.prot is not a setting"),
        ("[audit]\nshare = 10", "audit.share is 10, but it must be less than or equal to 1"),
        ('[results]\nsend_to = "10.0.0.5"', "must have the form AET@HOST:PORT"),
        ('[node]\ncallers = ["PACS"]', "must have the form AET@ADDRESS"),
        ("[results]\nretry_seconds = 300", "less than or equal to 60"),
        ('database = "mysql://u:secret@h/d"', "database is wrong: it must be a URL of PostgreSQL"),
        ('[[destinations]]\nname = "vna"\nto = "http://vna.example.org/dicom-web"', "must begin with https://"),
        ('[[destinations]]\nname = "a"\nto = "A@h:1"\nobjects = ["movie"]', "must be report or overlay"),
        ('[[destinations]]\nname = "a"\nto = "A@h:1"\nauthorities = "ca.pem"', "only with tls = true"),
        ('[sign_in]\nissuer = "https://login.example.org"\nclient_id = "demur"', "the groups that may read"),
        ("format_version = 2", "a later Demur"),
        ("[node", "is not valid TOML"),
    ],
)
def test_a_bad_setting_is_named(text, said, tmp_path):
    (tmp_path / "site.toml").write_text(f'bundles = ["b"]\n{text}\n')
    with pytest.raises(DemurError, match=said):
        load_settings(tmp_path / "site.toml")


@pytest.mark.parametrize(
    ("tables", "said"),
    [
        ({"node": {"host": "0.0.0.0"}}, "needs its callers"),
        ({"node": {"authorities": "ca.pem"}}, "both certificate and key"),
        ({"page": {"host": "0.0.0.0"}}, "needs TLS"),
        ({"page": {"host": "0.0.0.0", "behind_proxy": True}}, "what readers open"),
        ({"page": {"behind_proxy": True, "address": "https://demur.example.org"}}, "need accounts"),
    ],
)
def test_it_refuses_to_start_with_a_door_open(tables, said, band, tmp_path):
    site = new_site(tmp_path / "site", [band], **tables)
    with pytest.raises(DemurError, match=said):
        refuse_open_doors(site)
    if said == "need accounts":
        set_password(site.ledger, "Dr Ames", "correct horse battery")
        refuse_open_doors(site)
