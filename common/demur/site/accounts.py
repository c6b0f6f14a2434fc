"""The readers who may sign in."""

import secrets
from functools import cache

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.site.ledger import Ledger
from demur.site.schema import Account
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
        account.password_hash, account.session_key = password_hash, secrets.token_urlsafe()
        session.add(account)


def remove_account(ledger: Ledger, name: str) -> None:
    """Its sessions end. Its reads keep its name."""
    with ledger.writing() as session:
        if (account := _find(session, name)) is None:
            raise DemurError(f"there is no account called {name}; `demur site user list` shows them")
        session.delete(account)


def account_names(ledger: Ledger) -> list[str]:
    with ledger.reading() as session:
        return list(session.scalars(select(Account.name).order_by(Account.name)))


def session_key(ledger: Ledger, name: str) -> str | None:
    with ledger.reading() as session:
        return session.scalar(select(Account.session_key).where(Account.name == name))


def sign_in(ledger: Ledger, name: str, password: str) -> Account | None:
    """The account, if this is its password. An unknown name takes as long, so the time does not tell which exist."""
    with ledger.reading() as session:
        account = _find(session, name)
    try:
        _HASHER.verify(account.password_hash if account else _hash_of_nobody(), password)
    except VerificationError:
        return None
    return account


def end_sessions(ledger: Ledger, name: str) -> None:
    with ledger.writing() as session:
        if account := _find(session, name):
            account.session_key = secrets.token_urlsafe()


def _find(session: Session, name: str) -> Account | None:
    return session.scalar(select(Account).where(Account.name == " ".join(name.split())))


@cache
def _hash_of_nobody() -> str:
    return _HASHER.hash(secrets.token_urlsafe())
