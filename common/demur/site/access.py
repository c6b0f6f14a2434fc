"""Who is at the page: signing in and out, and the check that every request for patients' data passes."""

import secrets
import threading
import time
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import delete, select, update

from demur.site import accounts
from demur.site.folder import Site
from demur.site.schema import AccessEntry, Report, Visit
from demur.system.console import NOTICE, warn

PROVIDER_PATH = "/oidc"
_COOKIE = "demur_site"
_TRIES = 5
_SECONDS_LOCKED = 300
_SECONDS_OF_ONE_LOOK = 300
_TOKEN_HEADER = "X-CSRF-Token"
_OPENED = "opened a study"


class Credentials(BaseModel):
    name: Annotated[str, Field(max_length=accounts.LONGEST_NAME)]
    password: Annotated[str, Field(max_length=1000)]


def address_of(site: Site, request: Request) -> str:
    """The reader's. Behind a proxy it is the last in `X-Forwarded-For`, which is the one that the proxy wrote."""
    forwarded = request.headers.get("x-forwarded-for", "").rpartition(",")[2].strip()[:64]
    return (forwarded if site.settings.page.behind_proxy else "") or (request.client.host if request.client else "")


def give_cookie(site: Site, response: Response, cookie: str) -> None:
    """It ends when the browser is closed, if the session has not ended before."""
    response.set_cookie(_COOKIE, cookie, secure=bool(site.settings.page.address), httponly=True, samesite="strict")


class Access:
    """Everyone must sign in where other machines can reach the page, and anywhere once there has been an account."""

    def __init__(self, site: Site) -> None:
        self.site, self.ledger, self.page = site, site.ledger, site.settings.page
        self._is_closed = self.page.is_public or bool(site.settings.sign_in.issuer)
        self._failures: list[tuple[str, float]] = []
        self._one_at_a_time = threading.Lock()  # each hash takes 64 MB
        self.routes = APIRouter()
        self.routes.add_api_route("/session", self.session)
        self.routes.add_api_route("/active", self.active, methods=["POST"])
        self.routes.add_api_route("/sign-in", self.sign_in, methods=["POST"])
        self.routes.add_api_route("/sign-out", self.sign_out, methods=["POST"])

    def needs_accounts(self) -> bool:
        self._is_closed = self._is_closed or accounts.has_had_accounts(self.ledger)
        return self._is_closed

    def account(self, request: Request) -> str:
        """The name of who is signed in; "" on a site without accounts. Anyone else is refused.

        Only a POST keeps a session from being idle, since the pages ask for their lists by themselves.
        """
        if not self.needs_accounts():
            return ""
        if (visit := self._visit(request)) is None:
            raise HTTPException(401, "sign in first")
        if request.method != "GET":
            if not secrets.compare_digest(request.headers.get(_TOKEN_HEADER, "").encode(), visit.token.encode()):
                raise HTTPException(403, "this request did not come from the page; reload it, and try again")
            with self.ledger.writing() as session:
                session.execute(update(Visit).where(Visit.id == visit.id).values(active=time.time()))
        return visit.name

    def note_opening(self, request: Request, who: str, report: Report) -> None:
        """Log that someone is shown a study or one of its images. What follows within minutes is the same look."""
        address, now = address_of(self.site, request), time.time()
        same = select(AccessEntry.id).filter_by(
            study_id=report.study_id, address=address, **({"who": who} if who else {})
        )
        with self.ledger.reading() as session:
            if session.scalar(same.where(AccessEntry.at.between(now - _SECONDS_OF_ONE_LOOK, now)).limit(1)):
                return
        with self.ledger.writing() as session:
            accounts.note(session, who, _OPENED, address, report.study_id)

    def session(self, request: Request) -> dict[str, Any]:
        return self._described(self._visit(request))

    def active(self, request: Request) -> dict[str, Any]:
        """The page says that its reader is at work, though on one image."""
        self.account(request)
        return self.session(request)

    def sign_in(self, request: Request, response: Response, credentials: Credentials) -> dict[str, Any]:
        name, address = " ".join(credentials.name.split()), address_of(self.site, request)
        with self._one_at_a_time:
            self._failures = [each for each in self._failures if each[1] > time.monotonic() - _SECONDS_LOCKED]
            if sum(failed == name for failed, _ in self._failures) >= _TRIES:
                raise HTTPException(429, f"too many wrong passwords; try again in {_SECONDS_LOCKED // 60} minutes")
            if (account := accounts.sign_in(self.ledger, name, credentials.password)) is None:
                self._failures.append((name, time.monotonic()))
                warn(f"a sign-in from {address} failed")
                known = name in accounts.account_names(self.ledger)  # any other may be a password in the wrong field
                with self.ledger.writing() as session:
                    accounts.note(session, name * known, "failed to sign in", address)
                raise HTTPException(401, "the name or the password is wrong")
        give_cookie(self.site, response, cookie := accounts.begin_visit(self.ledger, account.name, address))
        with self.ledger.reading() as session:
            return self._described(accounts.visit_of(session, self.page, cookie))

    def sign_out(self, request: Request, response: Response) -> dict[str, Any]:
        """All the reader's sessions end, also one that was left open at another desk."""
        if name := self.account(request):
            with self.ledger.writing() as session:
                session.execute(delete(Visit).where(Visit.name == name))
                accounts.note(session, name, "signed out", address_of(self.site, request))
        response.delete_cookie(_COOKIE)
        return self._described(None)

    def _visit(self, request: Request) -> Visit | None:
        with self.ledger.reading() as session:
            return accounts.visit_of(session, self.page, request.cookies.get(_COOKIE, ""))

    def _described(self, visit: Visit | None) -> dict[str, Any]:
        """`provider` is where to go to sign in through the hospital, and `seconds_left` how long idling may last."""
        has_provider = bool(self.site.settings.sign_in.issuer)
        ends = visit and min(visit.active + 60 * self.page.idle_minutes, visit.since + 3600 * self.page.session_hours)
        return {
            "accounts": self.needs_accounts(),
            "passwords": not has_provider or bool(accounts.account_names(self.ledger)),
            "provider": f"{PROVIDER_PATH}/sign-in" * has_provider,
            "name": visit.name if visit else "",
            "token": visit.token if visit else "",
            "seconds_left": ends - time.time() if ends else 0,
            "notice": NOTICE,
        }
