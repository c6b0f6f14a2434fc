"""What every server shares: its socket, its page's files, errors as messages, and the guard in front of it."""

import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.system.console import NOTICE, say
from demur.system.errors import DemurError

MEGABYTE = 1_000_000

_OWN_NAMES = ("127.0.0.1", "localhost")
_POLICY = "Content-Security-Policy"  # the one header that a route may set for itself
_HEADERS = {
    _POLICY: ("default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """Refuses other sites' pages, other host names, and bodies above `megabytes`.

    Listening on the loopback is not enough: any page in the user's browser can send requests there, and can read the
    answers if it points a name of its own at 127.0.0.1. Any port is allowed in `Host`, so that an SSH tunnel works.

    Args:
        address: the origin under which other machines reach the server, such as "https://demur.example.org:8443".
    """

    def __init__(self, app: ASGIApp, megabytes: int, address: str = "") -> None:
        self.app = app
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

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                own_policy = {_POLICY: headers[_POLICY]} if _POLICY in headers else {}
                headers.update(_HEADERS | own_policy)
            await send(message)

        await (self._refusal(scope) or self.app)(scope, receive_within_limit, send_guarded)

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


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until Ctrl+C or SIGTERM, and then return, so that the caller can tidy up."""
    say(f"{NOTICE}\nOpen http://127.0.0.1:{listener.getsockname()[1]}/ in a browser. Ctrl+C stops the server.")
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
