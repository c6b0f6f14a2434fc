"""What is deleted and when, what a restored ledger does, and the ledger's way to PostgreSQL and back."""

import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from filelock import FileLock, Timeout
from sqlalchemy import event, select, update

from demur.bundle.folder import Bundle
from demur.site.folder import Site
from demur.site.node import Inbox
from demur.site.schema import Base, Study
from demur.site.status import status_of
from samples import STORED, run_cli
from ward import HEALTHY, ILL, Ward, as_bytes, free_port, image, new_site, values


def grow_old(site):
    with site.ledger.writing() as session:
        session.execute(update(Study).values(last_received=time.time() - 31 * 86400))


def files_with(site, text):
    return [path.name for path in site.root.rglob("*") if path.is_file() and text in path.read_bytes()]


def contents(ledger):
    with ledger.reading() as session:
        return {
            table.name: session.execute(select(table).order_by(table.c.id)).all()
            for table in Base.metadata.sorted_tables
        }


def restored(root, backup):
    for path in root.glob("ledger.sqlite*"):
        path.unlink()
    shutil.copy(backup, root / "ledger.sqlite")
    assert run_cli("site", "status", root) == 0
    return Ward(Site.open(root))


def test_images_and_names_are_deleted_once_they_are_old_and_have_been_read(ward):
    ward.receive(image("read", ILL, PatientName="Forgotten^Fay"), image("unread", PatientName="Waiting^Will"))
    ward.read(ward.reports("read"), label=1)
    grow_old(ward.site)
    assert ward.spool.delete_expired() == 1
    assert not files_with(ward.site, b"Forgotten") and files_with(ward.site, b"Waiting")
    assert [report.study.patient_name for report in ward.reports()] == ["", "Waiting^Will"]
    assert "since nobody has read them: 1." in status_of(ward.site).warnings[-1]


def test_a_late_image_takes_back_neither_the_finding_nor_the_read_of_one_that_was_deleted(ward):
    ward.receive(image("a", ILL))
    ward.read(ward.reports(), label=1)
    grow_old(ward.site)
    ward.spool.delete_expired()
    ward.receive(image("a", HEALTHY, number=1))
    [report], [sent] = ward.reports(), ward.outbox()
    assert (report.outcome, report.audit_label, values(sent, "Prediction")) == ("finding", 1, ["class1", "class0"])
    assert [answer.audit_label for answer in report.answers] == [1, None]


def test_names_are_deleted_from_the_copy_that_an_upgrade_made_too(tmp_path):
    site = Site.open(shutil.copytree(STORED / "site_alarmed_1/site", tmp_path / "site"))
    ward = Ward(site)
    ward.read([report for report in ward.reports() if report.to_read], label=0)
    assert "ledger.0001.sqlite" in files_with(site, "Müller".encode())
    grow_old(site)
    assert ward.spool.delete_expired() == len(ward.reports())
    assert not files_with(site, "Müller".encode())


def test_no_other_process_can_write_until_a_commit_has_copied_its_log(band, tmp_path):
    """That copy is made inside the commit. A write during it is what can corrupt a file before SQLite 3.51.3."""
    site, was_held = new_site(tmp_path / "site", [band]), []

    @event.listens_for(site.ledger._writing, "after_commit")
    def try_to_take_a_turn(session):
        try:
            FileLock(site.root / ".ledger.sqlite.lock").acquire(blocking=False)
        except Timeout:
            was_held.append(True)

    grow_old(site)
    assert was_held == [True]


@pytest.mark.slow
@pytest.mark.parametrize("on_a_new_machine", [False, True])
def test_a_restored_site_is_suspended_until_a_named_person_resumes_it(live, on_a_new_machine, tmp_path, capsys):
    root = live.site.root
    live.receive_usual("before", 6)
    live.read([report for report in live.reports("before") if report.drawn])
    audits = [watch.audits for watch in live.status.watches]
    assert run_cli("site", "backup", root, "--out", tmp_path / "backup.sqlite") == 0
    live.receive(image("after"))
    live.site.ledger.close()
    if on_a_new_machine:
        (root / "progress.json").unlink()

    again = restored(root, tmp_path / "backup.sqlite")
    assert again.status.state == "suspended" and "demur site resume" in again.status.next_step
    assert run_cli("site", "resume", root, "--by", "Dr Head") == 2 and "report them first" in capsys.readouterr().err
    again.spool.recover()
    again.receive()
    assert run_cli("site", "resume", root, "--by", "Dr Head") == 0
    again.receive(image("next"))
    assert [again.reports(name)[0].validated for name in ("after", "next")] == ["void", "here"]
    assert [watch.audits for watch in again.status.watches] == audits and any(audits)
    assert run_cli("site", "status", root) == 0 and again.status.history[-1].by == "Dr Head"


def test_a_plain_copy_from_before_a_suspension_cannot_be_resumed(live, tmp_path, capsys):
    root = live.site.root
    live.receive_usual("good", 6)
    live.site.ledger.close()
    shutil.copy(root / "ledger.sqlite", tmp_path / "copy")
    assert run_cli("site", "suspend", root, "--by", "Dr Head", "--reason", "It misses fractures.") == 0
    again = restored(root, tmp_path / "copy")
    assert again.status.state == "suspended" and any(report.recalled for report in again.reports("good"))
    assert run_cli("site", "resume", root, "--by", "Dr Head") == 2 and "cannot be resumed" in capsys.readouterr().err


@pytest.mark.external
def test_one_command_moves_a_released_ledger_to_postgresql_whole(postgres, tmp_path, capsys):
    root, url = shutil.copytree(STORED / "site_alarmed_1/site", tmp_path / "site"), postgres()
    with closing(Site.open(root).ledger) as ledger:
        before = contents(ledger)
    assert run_cli("site", "move", root, "--to", url) == 0
    site = Site.open(root)
    assert site.settings.database == url and not (root / "ledger.sqlite").exists() and contents(site.ledger) == before

    assert run_cli("site", "backup", root, "--out", tmp_path / "backup.sqlite") == 0
    with closing(sqlite3.connect(tmp_path / "backup.sqlite")) as backup:
        assert backup.execute("SELECT count(*) FROM answers").fetchall() == [(len(before["answers"]),)]
    Ward(site).receive(image("next"))  # whose ids go on from those that were copied
    assert status_of(site).studies == len(before["studies"]) + 1
    assert run_cli("site", "move", root, "--to", url) == 2 and "is not empty" in capsys.readouterr().err


@pytest.mark.external
def test_a_database_that_is_only_named_is_filled_for_a_new_site_and_refused_for_a_used_one(
    band, postgres, tmp_path, capsys
):
    new, used = new_site(tmp_path / "new", [band]).root, shutil.copytree(STORED / "site_1", tmp_path / "used")
    Bundle(STORED / "bone_exported_3").copy_to(used / "bundles/bone_exported_3")
    for root in (new, used):
        text = (root / "site.toml").read_text().replace('database = ""', "")
        (root / "site.toml").write_text(f'database = "{postgres()}"\n{text}')
    assert run_cli("site", "status", new) == 0 and not (new / "ledger.sqlite").exists()
    assert run_cli("site", "status", used) == 2 and "demur site move" in capsys.readouterr().err

    (new / "site.toml").write_text(f'database = "postgresql://demur:secret@127.0.0.1:{free_port()}/d"\n{text}')
    assert run_cli("site", "status", new) == 2
    assert "Check that the server is running" in (said := capsys.readouterr().err) and "secret" not in said


@pytest.mark.external
def test_images_are_refused_while_the_database_is_down_and_taken_when_it_is_back(band, postgres, tmp_path):
    import psycopg

    server, _, name = (url := postgres()).rpartition("/")
    ward = Ward(new_site(tmp_path / "site", [band], database=url))
    inbox, statuses = Inbox(ward.spool, lambda: None), []
    with psycopg.connect(f"{server}/postgres", autocommit=True) as administrator:
        for is_up in (False, True):
            administrator.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {is_up}")
            administrator.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s", [name]
            )
            statuses.append(inbox.take(as_bytes(image("a")), "TEST")[0])
    ward.receive()
    assert statuses == [0xA700, 0x0000] and len(ward.outbox()) == 1


@pytest.mark.parametrize("late", ["another picture", "a damaged file"])
def test_what_comes_under_the_uid_of_a_deleted_image_does_not_take_back_its_finding(ward, late):
    ward.receive(image("a", ILL))
    ward.read(ward.reports(), label=1)
    grow_old(ward.site)
    ward.spool.delete_expired()
    second = as_bytes(image("a", HEALTHY))
    for _ in range(2):
        ward.receive(second if late == "another picture" else second[:-100])
    [report] = ward.reports()
    assert (report.outcome, [answer.label for answer in report.answers]) == ("finding", [1, None])
