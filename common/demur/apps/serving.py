"""What the two servers share: the socket, the page's files, and errors as messages."""

import signal
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from demur.system.console import NOTICE, say
from demur.system.errors import DemurError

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
