"""The ledger's database, an SQLite file or PostgreSQL: its transactions, its locks, its migrations and its copies.

In both, readers never wait and writers take turns. So no transaction has to allow for another that writes meanwhile.
"""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, inspect, make_url, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.orm import Session, sessionmaker

from demur.site.schema import Base
from demur.system.console import say, track
from demur.system.errors import DemurError
from demur.system.extras import require

SCHEMA_VERSION = "0002"
MIGRATIONS = Path(__file__).parents[1] / "migrations" / "ledger"
_SECONDS_TO_WAIT_FOR_A_WRITER = 60
_ROWS_AT_ONCE = 500
_ENGINE_OPTIONS: dict[str, Any] = {
    "max_overflow": -1,
    "hide_parameters": True,  # they may name a patient, and an error may be logged
    "json_serializer": lambda value: to_json(value, inf_nan_mode="null").decode(),  # PostgreSQL refuses NaN
}

Claim = Callable[[str], bool]
"""Takes a piece of work by its name, unless another node has it."""


class LedgerError(DemurError):
    """The database could not be read or written, as on a full disk. The transaction left nothing behind."""


class Ledger(ABC):
    """Any number of threads and processes may use one. Before anything else, `create` it or `upgrade` it."""

    way_out: str

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self.name = engine, name
        self._reading = sessionmaker(engine, expire_on_commit=False)
        self._writing = sessionmaker(engine.execution_options(writes=True), expire_on_commit=False)

    @contextmanager
    def reading(self) -> Iterator[Session]:
        """A session that sees the ledger as it was at one moment."""
        with self._explaining(), self._reading.begin() as session:
            yield session

    @contextmanager
    def writing(self) -> Iterator[Session]:
        """A session with no other writer. Its changes are on the disk when the block ends, or none is."""
        with self._explaining(), self._turn(), self._writing.begin() as session:
            yield session

    @abstractmethod
    def holding(self, name: str) -> AbstractContextManager[object]:
        """Wait until no other thread or node of the running site holds this name."""

    @abstractmethod
    def claiming(self) -> AbstractContextManager[Claim]:
        """What is claimed in the block is free again when that ends, or when the process dies."""

    @abstractmethod
    def forget(self, studies: Collection[int]) -> None:
        """Leave no trace in its files of the names that have been deleted, as far as that is in Demur's hands."""

    @property
    def version(self) -> str | None:
        """That of its schema; None if it is empty."""
        with self.reading() as session:
            versioned = inspect(session.connection()).has_table("alembic_version")
            return session.scalar(text("SELECT version_num FROM alembic_version")) if versioned else None

    def create(self) -> None:
        with self.writing() as session:
            self._create(session)

    def upgrade(self) -> None:
        if (version := self.version) == SCHEMA_VERSION:
            return
        if version is None:  # taken for a new site, it would forget every alarm and every read
            raise DemurError(f"{self.name} is empty, though the site is not new; restore it from a backup")
        if version > SCHEMA_VERSION:
            raise DemurError(
                f"{self.name} has schema version {version}, and this Demur reads up to {SCHEMA_VERSION}; upgrade Demur"
            )
        self._keep_as_it_was(version)
        with self.writing() as session:
            _migrate(session)

    def copy_to(self, other: "Ledger") -> None:
        """Fill an empty ledger with this one as of one moment, whole or not at all."""
        with self.reading() as source, other.writing() as target:
            other._create(target)
            for table in track(Base.metadata.sorted_tables, "Copying the ledger's tables"):
                rows = source.execute(select(table).order_by(table.c.id).execution_options(yield_per=_ROWS_AT_ONCE))
                for part in rows.mappings().partitions():
                    target.execute(table.insert(), [dict(row) for row in part])
                if other.engine.dialect.name == "postgresql":  # whose counters do not follow the ids that are given
                    counter = func.pg_get_serial_sequence(table.name, "id")
                    target.execute(select(func.setval(counter, func.max(table.c.id))))

    def back_up(self, path: Path) -> None:
        """A whole copy as of one moment in an SQLite file, made while others go on writing."""
        if path.exists():
            raise DemurError(f"{path} exists already; choose a new file for the backup")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.unlink(missing_ok=True)
        partial.touch(0o600)
        try:
            self._write_backup(partial)
            partial.replace(path)
        except sqlite3.Error as error:
            raise DemurError(
                f"{path} could not be written: {error}. Free some space, or choose another disk"
            ) from error
        finally:
            for leftover in (partial, _lock_file(partial)):
                leftover.unlink(missing_ok=True)

    @property
    def is_backup(self) -> bool:
        """Whether it is known to be one that has not yet been `put_in_service`."""
        return False

    def put_in_service(self) -> None:  # noqa: B027, since a server's is always in service
        pass

    def close(self) -> None:
        self.engine.dispose()

    def _turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _keep_as_it_was(self, version: str) -> None:
        say(f"Upgrading the ledger from schema version {version}")

    def _write_backup(self, path: Path) -> None:
        with closing(FileLedger(path)) as copy:
            self.copy_to(copy)

    def _create(self, session: Session) -> None:
        if inspect(session.connection()).has_table("alembic_version"):
            raise DemurError(f"{self.name} is not empty; choose a database that is")
        _migrate(session)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except IntegrityError:  # a defect, which no user can mend
            raise
        except (DBAPIError, sqlite3.Error, Timeout) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")  # a detail may quote a value
            raise LedgerError(f"{self.name} could not be used: {cause}. {self.way_out}") from error


def ledger_at(url: str, root: Path) -> Ledger:
    """That of the setting `database`. An SQLite file's path is relative to `root`."""
    try:
        address = make_url(url)
    except (ArgumentError, ValueError):
        raise DemurError("the database's URL must have the form postgresql://USER@HOST:PORT/NAME") from None
    return FileLedger(root / str(address.database)) if address.drivername == "sqlite" else ServerLedger(address)


def _migrate(session: Session) -> None:
    from alembic import command, config  # slow to load, and seldom needed

    settings = config.Config()
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    settings.attributes["connection"] = session.connection()
    command.upgrade(settings, SCHEMA_VERSION)


def _is_writer(connection: Connection) -> bool:
    return bool(connection.get_execution_options().get("writes"))


class FileLedger(Ledger):
    """An SQLite file with a write-ahead log, for one node.

    Up to 3.51.2, SQLite can corrupt such a file if one connection commits while another copies the log into it (its
    "WAL-reset bug"). It makes that copy at the end of a commit, when it has let go of its own lock. So every writer
    holds a lock file as well, until its commit has returned.
    """

    way_out = "If the disk is full, free some space; if the file is damaged, restore it from a backup"
    _NAMES_HELD_AT_ONCE = 32
    _SECONDS_TO_WAIT_FOR_READERS = 2

    def __init__(self, path: Path) -> None:
        waiting = {"timeout": _SECONDS_TO_WAIT_FOR_A_WRITER}
        engine = create_engine(URL.create("sqlite", database=str(path)), connect_args=waiting, **_ENGINE_OPTIONS)
        event.listen(engine, "connect", self._prepare)
        event.listen(
            engine, "begin", lambda own: own.exec_driver_sql("BEGIN IMMEDIATE" if _is_writer(own) else "BEGIN")
        )
        super().__init__(engine, str(path))
        self.path = path
        self._among_threads, self._among_processes = threading.Lock(), FileLock(_lock_file(path))
        self._held = [threading.Lock() for _ in range(self._NAMES_HELD_AT_ONCE)]

    def holding(self, name: str) -> AbstractContextManager[object]:
        return self._held[hash(name) % len(self._held)]

    def claiming(self) -> AbstractContextManager[Claim]:
        return nullcontext(lambda name: True)

    def forget(self, studies: Collection[int]) -> None:
        """The log keeps old pages until it is emptied. If a reader is in the way, the next call does that."""
        with (
            self._explaining(),
            self._turn(),
            closing(sqlite3.connect(self.path, self._SECONDS_TO_WAIT_FOR_READERS)) as connection,
        ):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    @property
    def is_backup(self) -> bool:
        """A backup has no write-ahead log, whichever release made it."""
        with self.reading() as session:
            return session.scalar(text("PRAGMA journal_mode")) != "wal"

    def put_in_service(self) -> None:
        self.close()
        with (
            self._explaining(),
            self._turn(),
            closing(sqlite3.connect(self.path, _SECONDS_TO_WAIT_FOR_A_WRITER)) as connection,
        ):
            connection.execute("PRAGMA journal_mode = WAL")

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._among_threads, self._among_processes.acquire(_SECONDS_TO_WAIT_FOR_A_WRITER, poll_interval=0.005):
            yield

    def _keep_as_it_was(self, version: str) -> None:
        if not (copy := self.path.with_suffix(f".{version}.sqlite")).exists():
            self.back_up(copy)
            say(f"Upgrading the ledger. It is kept as it was in {copy}")

    def _write_backup(self, path: Path) -> None:
        with closing(sqlite3.connect(self.path)) as connection:
            connection.execute("VACUUM INTO ?", (str(path),))

    @staticmethod
    def _prepare(connection: sqlite3.Connection, record: Any) -> None:
        connection.isolation_level = None  # each transaction is begun by hand, so that reads and migrations are in it
        for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        connection.create_function("lower", 1, str.lower, deterministic=True)  # SQLite's own knows only ASCII


def _lock_file(ledger: Path) -> Path:
    return ledger.with_name(f".{ledger.name}.lock")


def forget_in_copy(path: Path, studies: Collection[int]) -> None:
    """Delete these studies' names from the copy that an upgrade or a move left, which may be of any version."""
    numbers = ", ".join(str(int(number)) for number in studies)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA secure_delete = ON")
        columns = {name for (name,) in connection.execute("SELECT name FROM pragma_table_info('studies')")}
        emptied = "patient_name = ''" + ", filed_under = NULL" * ("filed_under" in columns)
        connection.execute(f"UPDATE studies SET {emptied} WHERE id IN ({numbers})")
        reports = f"SELECT id FROM reports WHERE study_id IN ({numbers})"
        connection.execute(f"UPDATE deliveries SET content = NULL, due = NULL WHERE report_id IN ({reports})")


class ServerLedger(Ledger):
    """A PostgreSQL database, for any number of nodes. Its locks are advisory ones, which end with their connection."""

    way_out = "Check that the server is running, and `database` in site.toml"
    _SESSION = {  # noqa: RUF012
        # A node whose machine has died, or that hangs, must not keep its locks for long.
        "tcp_keepalives_idle": 15,
        "tcp_keepalives_interval": 5,
        "tcp_keepalives_count": 3,
        "idle_in_transaction_session_timeout": "'10min'",
        "default_transaction_isolation": "'read committed'",  # so that a writer sees what the one before it wrote
    }

    def __init__(self, address: URL) -> None:
        if address.drivername == "postgresql":
            require("postgres", "a ledger in PostgreSQL")
            address = address.set(drivername="postgresql+psycopg")
        if "psycopg" in address.drivername:
            address = address.update_query_dict({"connect_timeout": "10", "tcp_user_timeout": "30000", **address.query})
        try:
            engine = create_engine(address, pool_pre_ping=True, **_ENGINE_OPTIONS)
        except (ImportError, ArgumentError) as error:
            raise DemurError(f"the driver {address.drivername} is not installed; leave it out of the URL") from error
        event.listen(engine, "connect", self._prepare)
        event.listen(engine, "begin", self._begin)
        super().__init__(engine, f"the database {address.database} at {address.host or 'this machine'}")
        self._reading.configure(bind=engine.execution_options(isolation_level="REPEATABLE READ"))

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with self._explaining(), self.engine.begin() as connection:
            connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(name, 0))))
            yield

    @contextmanager
    def claiming(self) -> Iterator[Claim]:
        with self._explaining(), self.engine.begin() as own:
            yield lambda name: bool(own.scalar(select(func.pg_try_advisory_xact_lock(func.hashtextextended(name, 0)))))

    def forget(self, studies: Collection[int]) -> None:
        if studies:
            with (
                self._explaining(),
                self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection,
            ):
                connection.exec_driver_sql("VACUUM studies, deliveries")

    def _prepare(self, connection: Any, record: Any) -> None:
        with closing(connection.cursor()) as cursor:
            for name, value in self._SESSION.items():
                cursor.execute(f"SET {name} = {value}")
        connection.commit()

    @staticmethod
    def _begin(connection: Connection) -> None:
        if _is_writer(connection):
            connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtextextended('writing', 0))")
