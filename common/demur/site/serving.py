"""`demur site run`: the service, with its pages and what other programs ask of it over HTTP."""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fastapi import FastAPI

from demur.pages.server import launch_token, listen, server_for
from demur.site.access import PROVIDER_PATH, Access
from demur.site.dicomweb import dicomweb_routes
from demur.site.folder import Site
from demur.site.health import health_routes
from demur.site.pages import site_app
from demur.site.service import Service, refuse_open_doors, running
from demur.site.settings import tls_context
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError


def serve(site: Site, play: Callable[[Service], None] | None = None, stay: bool = True) -> None:
    """Run until Ctrl+C or SIGTERM. `play` is called once all is up; unless told to `stay`, it ends with that."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    token = launch_token()
    with suppress(KeyboardInterrupt), serving(site, token) as (service, address):
        node, link = site.settings.node, f"{address}/" + f"?token={token}" * (not Access(site).needs_accounts())
        over_tls = ", over TLS" * bool(node.certificate)
        say(f"{NOTICE}\nThe node {node.title} listens on {node.host}:{service.dicom_port}{over_tls}.")
        say(f"Open {link} in a browser. Ctrl+C stops the site.")
        if play:
            play(service)
            say(f"The worklist is at {link}, and links to the status." if stay else "The site has stopped.")
        while stay:
            time.sleep(60)


@contextmanager
def serving(site: Site, token: str = "") -> Iterator[tuple[Service, str]]:
    """The running service, and the address of its pages. Without accounts, those need the `token`."""
    refuse_open_doors(site)
    page, tls = site.settings.page, _tls_files(site)
    with running(site) as service, _listen(site) as listener:
        server = server_for(_whole_app(service, token or launch_token()), timeout_graceful_shutdown=5, **tls)
        thread = threading.Thread(target=server.run, args=([listener],), name="pages", daemon=True)
        thread.start()
        try:
            yield service, page.address or f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def _whole_app(service: Service, token: str) -> FastAPI:
    """Only the pages lie behind their guard. The rest is called by other machines, or from the provider's page."""
    site, app = service.site, FastAPI(openapi_url=None, telemetry={"auto_configure": False})
    app.include_router(health_routes(service))
    if site.settings.dicomweb.token:
        app.include_router(dicomweb_routes(service.inbox))
    if site.settings.sign_in.issuer:
        from demur.site.provider import provider_app  # slow to load

        app.mount(PROVIDER_PATH, provider_app(site))
    app.mount("/", site_app(service, token))
    return app


def _listen(site: Site) -> socket.socket:
    page = site.settings.page
    try:
        return listen(page.port, page.host)
    except DemurError as error:
        raise DemurError(
            f"the page cannot listen on {page.host}:{page.port}, which is in use or not allowed; choose another "
            "host or port under [page] in site.toml"
        ) from error


def _tls_files(site: Site) -> dict[str, str]:
    """As uvicorn takes them. They are tried here, since it would fail in its own thread."""
    page = site.settings.page
    if not page.certificate:
        return {}
    tls_context(site.root, True, page.certificate, page.key, "")
    return {"ssl_certfile": str(site.root / page.certificate), "ssl_keyfile": str(site.root / page.key)}
