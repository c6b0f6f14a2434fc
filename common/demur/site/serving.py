"""`demur site run`: the service, with its pages."""

import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from demur.pages.server import listen, server_for
from demur.site.folder import Site
from demur.site.pages import site_app
from demur.site.service import Service, refuse_open_doors, running
from demur.system.console import NOTICE, say
from demur.system.errors import DemurError


def serve(site: Site, play: Callable[[Service], None] | None = None, stay: bool = True) -> None:
    """Run until Ctrl+C or SIGTERM. `play` is called once all is up; unless told to `stay`, it ends with that."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(site) as (service, address):
        node = site.settings.node
        say(f"{NOTICE}\nThe node {node.title} listens on {node.host}:{service.dicom_port}.")
        say(f"Open {address}/ in a browser. Ctrl+C stops the site.")
        if play:
            play(service)
            say(
                f"The worklist is at {address}/ and the status at {address}/status" if stay else "The site has stopped."
            )
        while stay:
            time.sleep(60)


@contextmanager
def serving(site: Site) -> Iterator[tuple[Service, str]]:
    """The running service, and the address of its pages."""
    refuse_open_doors(site)
    page, tls = site.settings.page, _tls_files(site)
    with running(site) as service, _listen(site) as listener:
        server = server_for(site_app(service), timeout_graceful_shutdown=5, **tls)
        thread = threading.Thread(target=server.run, args=([listener],), name="pages", daemon=True)
        thread.start()
        try:
            yield service, page.address or f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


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
    certificate, key = str(site.root / page.certificate), str(site.root / page.key)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise DemurError(
            f"{certificate} and {key} must be a certificate and its unencrypted key, in PEM: {error.strerror}"
        ) from error
    return {"ssl_certfile": certificate, "ssl_keyfile": key}
