"""What every server shares: its socket, its page's files, errors as messages, and the guard in front of it."""

import json
import os
import re
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.system.console import NOTICE, say
from demur.system.errors import DemurError

MEGABYTE = 1_000_000
TOKEN_VARIABLE = "DEMUR_TOKEN"

_OWN_NAMES = ("127.0.0.1", "localhost")
_POLICY = "Content-Security-Policy"  # the one header that a route may set for itself
_HEADERS = {
    _POLICY: ("default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NO_TOKEN = (
    "this server shows patients only to those who have its token, which is new at each start. Open the address that "
    "it printed when it started; a page that is open in another tab then works again"
)


def launch_token() -> str:
    """A new secret; or that in `DEMUR_TOKEN`, for scripts and for annotators who must get through a restart."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(24)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise DemurError(f"{TOKEN_VARIABLE} must be at least 16 letters and digits; `openssl rand -hex 24` makes one")
    return token


class Guard:
    """Refuses whoever lacks the token, other sites' pages, other host names, and bodies above `megabytes`.

    Listening on the loopback is not enough: any page in the user's browser can send requests there, and can read the
    answers if it points a name of its own at 127.0.0.1. Any port is allowed in `Host`, so that an SSH tunnel works.
    Every other user of the machine can reach the loopback too. So, as with Jupyter, a request must have the token: in
    its address, in an `Authorization` header, or in the cookie that a browser gets for opening that address.

    Args:
        address: the origin under which other machines reach the server, such as "https://demur.example.org:8443".
        token: as `launch_token` gives it. With none, the app must see to its users by itself.
        is_open: whether a path needs no token, since it shows no patient or has a login. The page's files never do.
    """

    def __init__(
        self,
        app: ASGIApp,
        megabytes: int,
        address: str = "",
        token: str = "",
        is_open: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self.app = app
        self.token = token
        self.is_open = is_open
        self.address = address.rstrip("/")
        self.names = [*_OWN_NAMES, *filter(None, [urlsplit(address).hostname])]
        self.limit = megabytes * MEGABYTE
        self.too_large = f"the upload is above the limit of {megabytes:,} MB; send fewer or smaller files"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:  # a chunked body declares no length
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self.limit:
                raise HTTPException(413, self.too_large)
            return message

        in_words = False

        async def send_guarded(message: Message) -> None:
            nonlocal in_words
            if in_words:
                detail = str(json.loads(message["body"]).get("detail", "this page is not here"))
                message = {**message, "body": f"{detail[:1].upper()}{detail[1:]}.".encode()}
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                is_error = message["status"] >= 400 and headers.get("content-type") == "application/json"
                if in_words := is_error and Headers(scope=scope).get("sec-fetch-dest") == "document":  # for a person
                    headers["content-type"] = "text/plain; charset=utf-8"
                    del headers["content-length"]
                own_policy = {_POLICY: headers[_POLICY]} if _POLICY in headers else {}
                headers.update(_HEADERS | own_policy)
            await send(message)

        responder = self._refusal(scope) or self._token_check(Request(scope)) or self.app
        await responder(scope, receive_within_limit, send_guarded)

    def link(self, page: str) -> str:
        """The address of a page, such as "http://127.0.0.1:8000/", with the token that opens it."""
        return f"{page}?token={self.token}" if self.token else page

    def _token_check(self, request: Request) -> Response | None:
        """None to let the request through. A browser is first sent on to the same address without the token."""
        path, headers = request.scope["path"], request.headers
        if not self.token:
            return None
        cookie = f"demur-token-{request.url.port or 0}"  # a browser shares a host's cookies between its ports
        is_page = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        if is_page and self._is_token(request.query_params.get("token", "")):
            query = request.url.remove_query_params("token").query
            onward = RedirectResponse("/" + path.lstrip("/\\") + f"?{query}" * bool(query), 303)
            onward.set_cookie(cookie, self.token, httponly=True, samesite="lax")
            return onward
        in_header = headers.get("authorization", "").rpartition(" ")[2]
        offered = (request.query_params.get("token", ""), in_header, request.cookies.get(cookie, ""))
        if any(map(self._is_token, offered)) or path.startswith("/static/") or self.is_open(path):
            return None
        return JSONResponse({"detail": _NO_TOKEN}, 403)

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(), self.token.encode())

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if "[" in host or "]" in host or urlsplit(f"//{host}").hostname not in self.names:
            return JSONResponse({"detail": f"this server answers only as {' or '.join(self.names)}"}, 403)
        follows_link = (scope["method"], scope["path"], headers.get("sec-fetch-dest")) == ("GET", "/", "document")
        from_elsewhere = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not follows_link
        on_loopback = urlsplit(f"//{host}").hostname in _OWN_NAMES
        own_origins = {None, self.address or None, f"http://{host}" if on_loopback else None}
        if from_elsewhere or headers.get("origin") not in own_origins:
            return JSONResponse({"detail": "this server answers only its own page"}, 403)
        if int(headers.get("content-length", 0)) > self.limit:
            return JSONResponse({"detail": self.too_large}, 413)
        return None


_STATIC = Path(__file__).with_name("static")


def listen(port: int, host: str = "127.0.0.1") -> socket.socket:
    """Taken before the slow start, so that a busy port is known at once. Another `host` needs a login."""
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise DemurError(f"port {port} is in use or not allowed; choose another with --port") from error


def server_for(app: ASGIApp, **options: Any) -> uvicorn.Server:
    """With no access log, since an image's name may be a patient's. The `options` are uvicorn's."""
    settings: dict[str, Any] = {"log_level": "warning", "access_log": False, "ws": "none", "proxy_headers": False}
    return uvicorn.Server(uvicorn.Config(app, **settings | options))


def run(app: Guard, listener: socket.socket) -> None:
    """Serve until Ctrl+C or SIGTERM, and then return, so that the caller can tidy up."""
    link = app.link(f"http://127.0.0.1:{listener.getsockname()[1]}/")
    say(f"{NOTICE}\nOpen {link} in a browser. Ctrl+C stops the server.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server_for(app).run([listener])


def app_with_page(page: str) -> FastAPI:
    """An app that serves `page` at /. FastAPI's own documentation pages are off: they load code from elsewhere."""
    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})
    app.add_api_route("/", lambda: FileResponse(_STATIC / page))
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_exception_handler(DemurError, bad_request)
    app.add_exception_handler(RequestValidationError, bad_request)
    return app


def bad_request(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        faults = (f"{fault['loc'][-1]}: {fault['msg'].lower()}" for fault in error.errors())
        return JSONResponse({"detail": "; ".join(faults)}, 400)
    return JSONResponse({"detail": str(error)}, 400)
