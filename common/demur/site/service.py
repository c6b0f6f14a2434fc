"""The running site: a receiver, and a thread each for reporting, for every destination and for keeping house."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from demur.site.accounts import account_names, end_old_visits
from demur.site.folder import SETTINGS, Site, enter_new_bundles, only_one
from demur.site.ledger import FileLedger
from demur.site.node import Inbox, Receiver
from demur.site.reporter import Reporter, discreet_account
from demur.site.restoring import notice_restore
from demur.site.sender import Sender
from demur.site.settings import is_loopback
from demur.site.spool import Spool
from demur.system.console import warn
from demur.system.errors import DemurError

_SECONDS_BETWEEN_LOOKS = 1.0  # at what other processes may have written: reads, and changes of state
_SECONDS_BETWEEN_ROUNDS = 5.0
_SECONDS_BETWEEN_DELETIONS = 600.0
_SECONDS_AFTER_AN_ERROR = 5.0
_SECONDS_TO_FINISH = 30.0


class Worker(threading.Thread):
    """Repeats `step`, and rests whenever that has found nothing to do. An error ends a step, never the service."""

    def __init__(self, name: str, step: Callable[[], object], rest: float) -> None:
        super().__init__(name=name, daemon=True)
        self.step, self.rest, self.wanted, self.stopping = step, rest, threading.Event(), False
        self.error = ""

    def run(self) -> None:
        while not self.stopping:
            self.wanted.clear()
            try:
                rest, self.error = 0 if self.step() else self.rest, ""
            except Exception as error:
                if (account := discreet_account(error)) != self.error:
                    warn(f"{self.name} failed, and will be tried again: {account}")
                rest, self.error = _SECONDS_AFTER_AN_ERROR, account
            if not self.stopping:
                self.wanted.wait(rest)

    def stop(self) -> None:
        self.stopping = True
        self.wanted.set()
        self.join(_SECONDS_TO_FINISH)


@dataclass(frozen=True)
class Service:
    """`wake` makes it look at the ledger now, as after a read."""

    site: Site
    reporter: Reporter
    inbox: Inbox
    dicom_port: int
    wake: Callable[[], None]
    workers: list[Worker]


@contextmanager
def running(site: Site) -> Iterator[Service]:
    """Receive, report and send until the block ends. The process may as well be killed: all state is in the ledger."""
    refuse_open_doors(site)
    with ExitStack() as stack:
        if isinstance(site.ledger, FileLedger):
            stack.enter_context(only_one(site))
        notice_restore(site)
        enter_new_bundles(site.ledger, site.root, site.settings)
        spool, reporter = Spool(site), Reporter(site)
        spool.recover()
        senders = [
            Worker(f"sending to {name or 'the PACS'}", Sender(site, destination).send_due, _SECONDS_BETWEEN_LOOKS)
            for name, destination in site.settings.outboxes.items()
            if destination.to
        ]

        def report() -> bool:
            if has_reported := reporter.report_due():
                for sender in senders:
                    sender.wanted.set()
            return has_reported

        def keep_house() -> None:
            notice_restore(site)
            end_old_visits(site.ledger, site.settings.page)

        quiet = site.settings.node.quiet_seconds
        reporting = Worker("reporting", report, min(quiet / 2, _SECONDS_BETWEEN_LOOKS) or _SECONDS_BETWEEN_LOOKS)
        workers = [
            *senders,
            reporting,
            Worker("keeping house", keep_house, _SECONDS_BETWEEN_ROUNDS),
            Worker("deleting old images", spool.delete_expired, _SECONDS_BETWEEN_DELETIONS),
        ]
        for worker in workers:
            worker.start()
            stack.callback(worker.stop)
        inbox = Inbox(spool, lambda: None if quiet else reporting.wanted.set())
        receiver = Receiver(inbox)
        stack.callback(receiver.close)
        yield Service(site, reporter, inbox, receiver.port, reporting.wanted.set, workers)


def refuse_open_doors(site: Site) -> None:
    """Beyond this machine, nothing is served to an unknown caller or reader, and no password travels in the clear."""
    node, page, path = site.settings.node, site.settings.page, site.root / SETTINGS
    if not is_loopback(node.host) and not node.callers:
        raise DemurError(
            f'{path}: the node is to listen on {node.host}, so it needs its callers, as in callers = ["PACS@10.0.0.5"]'
        )
    if bool(node.certificate) != bool(node.key) or (node.authorities and not node.certificate):
        raise DemurError(f"{path}: DICOM over TLS needs both certificate and key under [node]")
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
    if not site.settings.sign_in.issuer and not account_names(site.ledger):
        raise DemurError(
            f"other machines are to reach the page, so its readers need accounts; make one with `demur site user add "
            f"{site.root} NAME`, or name the hospital's provider under [sign_in]"
        )
