"""The readers who may sign in, their sessions, and the log of what each has seen."""

import hashlib
import secrets
import time
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from demur.site.ledger import Ledger
from demur.site.schema import AccessEntry, Account, Visit
from demur.site.settings import Page
from demur.system.errors import DemurError

SHORTEST_PASSWORD = 12
LONGEST_NAME = 80
_HASHER = PasswordHasher()  # Argon2id, with the costs of RFC 9106


def checked_name(name: str) -> str:
    """A person's name as the ledger keeps it."""
    name = " ".join(name.split())
    if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise DemurError(f"give the person's name, in at most {LONGEST_NAME} printable characters")
    return name


def set_password(ledger: Ledger, name: str, password: str) -> None:
    """Make the account if it is new. Its sessions end."""
    name = checked_name(name)
    if len(password) < SHORTEST_PASSWORD:
        raise DemurError(f"the password has {len(password)} characters, but needs at least {SHORTEST_PASSWORD}")
    password_hash = _HASHER.hash(password)
    with ledger.writing() as session:
        account = _find(session, name) or Account(name=name)
        account.password_hash = password_hash
        session.add(account)
        session.execute(delete(Visit).where(Visit.name == name))


def remove_account(ledger: Ledger, name: str) -> None:
    """Its sessions end. Its reads keep its name, and the site goes on asking everyone to sign in."""
    with ledger.writing() as session:
        if (account := _find(session, name)) is None or not account.password_hash:
            raise DemurError(f"there is no account called {name}; `demur site user list` shows them")
        account.password_hash = ""
        session.execute(delete(Visit).where(Visit.name == account.name))


def account_names(ledger: Ledger) -> list[str]:
    with ledger.reading() as session:
        return list(session.scalars(select(Account.name).where(Account.password_hash != "").order_by(Account.name)))


def has_had_accounts(ledger: Ledger) -> bool:
    with ledger.reading() as session:
        return session.scalar(select(Account.id).limit(1)) is not None


def sign_in(ledger: Ledger, name: str, password: str) -> Account | None:
    """The account, if this is its password. An unknown name takes as long, so the time does not tell which exist."""
    with ledger.reading() as session:
        account = _find(session, name)
    try:
        _HASHER.verify((account and account.password_hash) or _hash_of_nobody(), password)
    except VerificationError:
        return None
    return account


def begin_visit(ledger: Ledger, name: str, address: str, action: str = "signed in") -> str:
    """Return the session's cookie. The ledger keeps only its hash, so that a backup opens no session."""
    cookie, now = secrets.token_urlsafe(), time.time()
    with ledger.writing() as session:
        session.add(Visit(key=_key(cookie), name=name, token=secrets.token_hex(), since=now, active=now))
        note(session, name, action, address)
    return cookie


def visit_of(session: Session, page: Page, cookie: str) -> Visit | None:
    """None if it has ended."""
    return session.scalar(select(Visit).where(Visit.key == _key(cookie), ~_is_over(page)))


def end_old_visits(ledger: Ledger, page: Page) -> None:
    with ledger.reading() as session:
        if session.scalar(select(Visit.id).where(_is_over(page)).limit(1)) is None:
            return
    with ledger.writing() as session:
        for name in session.scalars(delete(Visit).where(_is_over(page)).returning(Visit.name)).all():
            note(session, name, "timed out")


def note(session: Session, who: str, action: str, address: str = "", study_id: int | None = None) -> None:
    """Enter a line in the access log."""
    session.add(AccessEntry(at=time.time(), who=who, action=action, address=address, study_id=study_id))


def _is_over(page: Page) -> ColumnElement[bool]:
    """Of a visit. A clock that is set back does not prolong it."""
    now = time.time()
    return (func.abs(Visit.active - now) > 60 * page.idle_minutes) | (Visit.since < now - 3600 * page.session_hours)


def _key(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()


def _find(session: Session, name: str) -> Account | None:
    return session.scalar(select(Account).where(Account.name == " ".join(name.replace("\0", "").split())))


@cache
def _hash_of_nobody() -> str:
    return _HASHER.hash(secrets.token_urlsafe())
