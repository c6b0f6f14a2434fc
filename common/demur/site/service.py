"""The running site: a receiver, and a thread each for reporting, sending and deleting."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from filelock import FileLock, Timeout

from demur.site.accounts import account_names
from demur.site.folder import SETTINGS, Site, enter_new_bundles
from demur.site.node import Receiver
from demur.site.reporter import Reporter, discreet_account
from demur.site.sender import Sender
from demur.site.settings import is_loopback
from demur.site.spool import Spool
from demur.system.console import warn
from demur.system.errors import DemurError

_SECONDS_BETWEEN_LOOKS = 1.0  # at what other processes may have written: reads, and changes of state
_SECONDS_BETWEEN_DELETIONS = 600.0
_SECONDS_AFTER_AN_ERROR = 5.0
_SECONDS_TO_FINISH = 30.0


class _Worker(threading.Thread):
    """Repeats `step`, which returns how many seconds it may rest. An error ends a step, never the service."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        super().__init__(name=name, daemon=True)
        self.step, self.wanted, self.stopping = step, threading.Event(), False

    def run(self) -> None:
        last_error = ""
        while not self.stopping:
            self.wanted.clear()
            try:
                rest, last_error = self.step(), ""
            except Exception as error:
                if (account := discreet_account(error)) != last_error:
                    warn(f"{self.name} failed, and will be tried again: {account}")
                rest, last_error = _SECONDS_AFTER_AN_ERROR, account
            if not self.stopping:
                self.wanted.wait(max(rest, 0))

    def stop(self) -> None:
        self.stopping = True
        self.wanted.set()
        self.join(_SECONDS_TO_FINISH)


@dataclass(frozen=True)
class Service:
    """`wake` makes it look at the ledger now, as after a read."""

    site: Site
    reporter: Reporter
    dicom_port: int
    wake: Callable[[], None]


@contextmanager
def running(site: Site) -> Iterator[Service]:
    """Receive, report and send until the block ends. The process may as well be killed: all state is in the ledger."""
    refuse_open_doors(site)
    with ExitStack() as stack:
        stack.enter_context(_only_one(site))
        enter_new_bundles(site.ledger, site.root, site.settings.bundles)
        spool, reporter = Spool(site), Reporter(site)
        spool.recover()
        sender = Sender(site, site.settings.results.send_to) if site.settings.results.send_to else None

        def report() -> float:
            if reporter.report_due():
                sending.wanted.set()
                return 0
            quiet = reporter.seconds_to_next()
            return _SECONDS_BETWEEN_LOOKS if quiet is None else min(quiet, _SECONDS_BETWEEN_LOOKS)

        reporting = _Worker("reporting", report)
        sending = _Worker("sending", lambda: 0 if sender and sender.send_due() else _SECONDS_BETWEEN_LOOKS)
        deleting = _Worker("deleting old images", lambda: 0 if spool.delete_expired() else _SECONDS_BETWEEN_DELETIONS)
        # With a quiet time longer than a look, the next look is soon enough.
        hurry = site.settings.node.quiet_seconds < _SECONDS_BETWEEN_LOOKS
        for worker in (sending, reporting, deleting):
            worker.start()
            stack.callback(worker.stop)
        receiver = Receiver(site.settings.node, spool, reporting.wanted.set if hurry else lambda: None)
        stack.callback(receiver.close)
        yield Service(site, reporter, receiver.port, reporting.wanted.set)


def refuse_open_doors(site: Site) -> None:
    """Beyond this machine, nothing is served to an unknown caller or reader, and no password travels in the clear."""
    node, page, path = site.settings.node, site.settings.page, site.root / SETTINGS
    if not is_loopback(node.host) and not node.callers:
        raise DemurError(
            f'{path}: the node is to listen on {node.host}, so it needs its callers, as in callers = ["PACS@10.0.0.5"]'
        )
    if bool(page.certificate) != bool(page.key):
        raise DemurError(f"{path}: TLS needs both certificate and key under [page]")
    if not (page.is_public or page.certificate):
        return
    if not (page.certificate or page.behind_proxy):
        raise DemurError(
            f"{path}: other machines are to reach the page, so it needs TLS; give certificate and key under [page], or "
            "set behind_proxy = true if a proxy serves it over TLS"
        )
    if not page.address:
        raise DemurError(f'{path}: say under [page] what readers open, as in address = "https://demur.example.org"')
    if not account_names(site.ledger):
        raise DemurError(
            f"other machines are to reach the page, so its readers need accounts; make one with `demur site user add "
            f"{site.root} NAME`"
        )


@contextmanager
def _only_one(site: Site) -> Iterator[None]:
    lock = FileLock(site.root / "run.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise DemurError(f"{site.root} is running already; stop that `demur site run` first") from error
    try:
        yield
    finally:
        lock.release()
