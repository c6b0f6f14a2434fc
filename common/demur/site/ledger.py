"""The ledger's SQLite file: its transactions, its migrations and its backups."""

import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event, inspect, text
from sqlalchemy.exc import DatabaseError, IntegrityError
from sqlalchemy.orm import Session, sessionmaker

from demur.system.console import say
from demur.system.errors import DemurError

SCHEMA_VERSION = "0002"
MIGRATIONS = Path(__file__).parents[1] / "migrations" / "ledger"
_SECONDS_TO_WAIT_FOR_A_WRITER = 60


class LedgerError(DemurError):
    """The file could not be read or written, as on a full disk. The transaction left nothing behind."""


class Ledger:
    """Any number of threads and processes may use one file. Readers never wait, and writers take turns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"timeout": _SECONDS_TO_WAIT_FOR_A_WRITER},
            max_overflow=-1,
            hide_parameters=True,  # they may name a patient, and an error may be logged
        )
        event.listen(self.engine, "connect", _prepare)
        event.listen(self.engine, "begin", _begin)
        self._reading = sessionmaker(self.engine, expire_on_commit=False)
        self._writing = sessionmaker(self.engine.execution_options(writes=True), expire_on_commit=False)
        self._upgrade()

    def reading(self) -> AbstractContextManager[Session]:
        """A session that sees the ledger as it was at one moment."""
        return self._transaction(self._reading)

    def writing(self) -> AbstractContextManager[Session]:
        """A session with no other writer. Its changes are on the disk when the block ends, or none is."""
        return self._transaction(self._writing)

    def back_up(self, path: Path) -> None:
        """A whole copy as of one moment, made while others go on writing."""
        if path.exists():
            raise DemurError(f"{path} exists already; choose a new file for the backup")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.unlink(missing_ok=True)
        partial.touch(0o600)
        try:
            with closing(sqlite3.connect(self.path)) as connection:
                connection.execute("VACUUM INTO ?", (str(partial),))
            partial.replace(path)
        except sqlite3.Error as error:
            raise DemurError(
                f"{path} could not be written: {error}. Free some space, or choose another disk"
            ) from error
        finally:
            partial.unlink(missing_ok=True)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _transaction(self, sessions: sessionmaker[Session]) -> Iterator[Session]:
        try:
            with sessions.begin() as session:
                yield session
        except IntegrityError:  # a defect, which no user can mend
            raise
        except DatabaseError as error:
            raise LedgerError(
                f"{self.path} could not be used: {error.orig}. If the disk is full, free some space; if the file is "
                "damaged, restore it from a backup"
            ) from error

    def _upgrade(self) -> None:
        with self.reading() as session:
            versioned = inspect(session.connection()).has_table("alembic_version")
            version = session.scalar(text("SELECT version_num FROM alembic_version")) if versioned else None
        if version == SCHEMA_VERSION:
            return
        if version and version > SCHEMA_VERSION:
            raise DemurError(
                f"{self.path} has schema version {version}, and this Demur reads up to {SCHEMA_VERSION}; upgrade Demur"
            )
        if version and not (copy := self.path.with_suffix(f".{version}.sqlite")).exists():
            self.back_up(copy)
            say(f"Upgrading the ledger. It is kept as it was in {copy}")
        from alembic import command, config  # slow to load, and seldom needed

        settings = config.Config()
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self.writing() as session:
            settings.attributes["connection"] = session.connection()
            command.upgrade(settings, SCHEMA_VERSION)


def _prepare(connection: sqlite3.Connection, record: Any) -> None:
    connection.isolation_level = None  # `_begin` starts each transaction, so that reads and migrations are in it too
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
