"""What stands between a server that holds patient images and everything but its own page."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
