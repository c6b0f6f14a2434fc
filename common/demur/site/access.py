"""Who is at the page: signing in and out, and the check that every request for patients' data passes."""

import secrets
import threading
import time
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from demur.site import accounts
from demur.site.folder import Site
from demur.system.console import NOTICE, warn

_TRIES = 5
_SECONDS_LOCKED = 300
_TOKEN_HEADER = "X-CSRF-Token"


class Credentials(BaseModel):
    name: Annotated[str, Field(max_length=accounts.LONGEST_NAME)]
    password: Annotated[str, Field(max_length=1000)]


class Access:
    """Accounts are needed where other machines can reach the page, and anywhere once one exists."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._failures: list[tuple[str, float]] = []
        self._one_at_a_time = threading.Lock()  # each hash takes 64 MB
        self.routes = APIRouter()
        self.routes.add_api_route("/session", self.session)
        self.routes.add_api_route("/sign-in", self.sign_in, methods=["POST"])
        self.routes.add_api_route("/sign-out", self.sign_out, methods=["POST"])

    def account(self, request: Request) -> str:
        """The name of who is signed in; "" on a site without accounts. Anyone else is refused."""
        if not self._needs_accounts():
            return ""
        if not (name := self._signed_in(request)):
            raise HTTPException(401, "sign in first")
        sent = request.headers.get(_TOKEN_HEADER, "").encode()
        if request.method != "GET" and not secrets.compare_digest(sent, request.session["token"].encode()):
            raise HTTPException(403, "this request did not come from the page; reload it, and try again")
        return name

    def session(self, request: Request) -> dict[str, Any]:
        name = self._signed_in(request)
        token = request.session["token"] if name else ""
        return {"accounts": self._needs_accounts(), "name": name, "token": token, "notice": NOTICE}

    def sign_in(self, request: Request, credentials: Credentials) -> dict[str, Any]:
        name = " ".join(credentials.name.split())
        with self._one_at_a_time:
            self._failures = [each for each in self._failures if each[1] > time.monotonic() - _SECONDS_LOCKED]
            if sum(failed == name for failed, _ in self._failures) >= _TRIES:
                raise HTTPException(429, f"too many wrong passwords; try again in {_SECONDS_LOCKED // 60} minutes")
            if (account := accounts.sign_in(self.site.ledger, name, credentials.password)) is None:
                self._failures.append((name, time.monotonic()))
                warn(f"a sign-in from {request.client.host if request.client else 'a caller'} failed")
                raise HTTPException(401, "the name or the password is wrong")
        request.session.update(name=account.name, key=account.session_key, since=time.time(), token=secrets.token_hex())
        return self.session(request)

    def sign_out(self, request: Request) -> dict[str, Any]:
        """The cookie is only signed, so a copy of it would still pass. Hence all the account's sessions end."""
        accounts.end_sessions(self.site.ledger, self.account(request))
        request.session.clear()
        return self.session(request)

    def _needs_accounts(self) -> bool:
        return self.site.settings.page.is_public or bool(accounts.account_names(self.site.ledger))

    def _signed_in(self, request: Request) -> str:
        session = request.session
        if "name" not in session or time.time() - session["since"] > 3600 * self.site.settings.page.session_hours:
            return ""
        return session["name"] if accounts.session_key(self.site.ledger, session["name"]) == session["key"] else ""
