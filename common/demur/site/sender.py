"""Takes results from the ledger's outbox to one destination, by C-STORE or STOW-RS, until it has them."""

import io
import secrets
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category
from sqlalchemy import select, update
from sqlalchemy.orm import undefer

from demur.imaging.dicom_header import discreetly
from demur.pacs import KINDS
from demur.site.folder import Site
from demur.site.node import new_entity, send_without_delay
from demur.site.schema import Delivery, Report
from demur.site.settings import Destination, Peer, tls_context
from demur.site.worklist import awaits_blind_read
from demur.system.console import say, warn

SENT_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
HAS_IT_ALREADY = 0x0111
_OBJECTS_AT_ONCE = 32
_SECONDS_BETWEEN_ENTRIES = 1.0
_FAILURE_REASON = "00081197"  # its tag, in the reply to STOW-RS


class _Refused(Exception):
    """The destination did not take one object. The message says why."""


class _Unreachable(Exception):
    """It takes nothing at present. The message says why."""


Store = Callable[[bytes], str]
"""Sends a file, and returns the warning that it was taken with, or ""."""


class Sender:
    """An object whose success was never heard is sent again. It has the same UID, so the PACS keeps one."""

    def __init__(self, site: Site, destination: Destination) -> None:
        self.ledger, self.settings, self.destination = site.ledger, site.settings.results, destination
        self.title, node = site.settings.node.title, site.settings.node
        self._tls: ssl.SSLContext | None = None
        if destination.tls or not isinstance(destination.to, Peer):
            own = destination if destination.certificate else node
            self._tls = tls_context(site.root, False, own.certificate, own.key, destination.authorities)
        self._failures_to_connect = 0
        self._connect_after = 0.0
        self._trouble = self._warning = ""

    def send_due(self) -> bool:
        """Send what is due, over one connection. Return whether anything was delivered.

        One node at a time sends to a destination, so that no report overtakes the one that it replaces.
        """
        if time.monotonic() < self._connect_after:
            return False
        with self.ledger.claiming() as claim:
            if not claim(f"sending to {self.destination.name}") or not (due := self._due()):
                return False
            began, to = time.monotonic(), self.destination.to
            try:
                with self._association(to) if isinstance(to, Peer) else self._web_client(to) as store:
                    delivered = self._send(store, due)
            except _Unreachable as error:
                self._connect_after = began + self._pause(self._failures_to_connect)
                self._failures_to_connect += 1
                self._enter({each.id: {"attempts": each.attempts + 1, "error": str(error)} for each in due})
                self._note(str(error))
                return False
        self._failures_to_connect = 0
        return delivered

    def _due(self) -> Sequence[Delivery]:
        """In their order. One whose time is further off than any pause was put off before the clock was set back."""
        now = time.time()
        is_due = (Delivery.due <= now) | (Delivery.due > now + self.settings.retry_seconds)
        query = select(Delivery).join(Report).where(is_due, Delivery.destination == self.destination.name)
        query = query.where(Report.to_void == "", *[~awaits_blind_read()] * self.settings.hold_until_read)
        with self.ledger.reading() as session:
            numbers = sorted(session.scalars(query.with_only_columns(Delivery.id)))[:_OBJECTS_AT_ONCE]
            whole = select(Delivery).where(Delivery.id.in_(numbers)).options(undefer(Delivery.content))
            return session.scalars(whole.order_by(Delivery.id)).all() if numbers else []

    def _send(self, store: Store, due: Sequence[Delivery]) -> bool:
        outcomes: dict[int, dict[str, Any]] = {}
        entered, delivered = time.monotonic(), False
        try:
            for delivery in due:
                outcome: dict[str, Any] = {"attempts": delivery.attempts + 1, "error": ""}
                try:
                    self._note_warning(store(delivery.content or b""))
                    outcome |= {"due": None, "content": None, "sent_at": time.time()}
                    outcome["sent_to"], delivered = str(self.destination.to), True
                except _Refused as error:
                    outcome |= {"due": time.time() + self._pause(delivery.attempts), "error": str(error)}
                outcomes[delivery.id] = outcome
                self._note(outcome["error"])
                if time.monotonic() - entered > _SECONDS_BETWEEN_ENTRIES:
                    self._enter(outcomes)
                    outcomes, entered = {}, time.monotonic()
        finally:
            self._enter(outcomes)
        return delivered

    def _enter(self, outcomes: dict[int, dict[str, Any]]) -> None:
        """A failure does not put back what has been taken out of the outbox meanwhile."""
        if not outcomes:
            return
        with self.ledger.writing() as session:
            if sent := [{"id": number} | outcome for number, outcome in outcomes.items() if not outcome["error"]]:
                session.execute(update(Delivery), sent)
            for number, outcome in outcomes.items():
                if outcome["error"]:
                    still_due = update(Delivery).where(Delivery.id == number, Delivery.due.is_not(None))
                    session.execute(still_due.values(outcome))

    @contextmanager
    def _association(self, peer: Peer) -> Iterator[Store]:
        entity, timeout = new_entity(self.title), self.settings.timeout_seconds
        entity.connection_timeout = entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = timeout
        # Offered both in one context, a PACS may pick Implicit VR. Converting to that costs half as much as the model.
        contexts = [build_context(sop_class, syntax) for sop_class in KINDS.values() for syntax in SENT_SYNTAXES]
        handlers: list = [(evt.EVT_CONN_OPEN, send_without_delay)]
        tls = (self._tls, peer.host) if self._tls else None
        try:
            association = entity.associate(
                peer.host, peer.port, contexts, peer.title, tls_args=tls, evt_handlers=handlers
            )
        except OSError:
            raise _Unreachable("its host name is not known") from None
        if association.is_rejected:
            raise _Unreachable("it rejected the association; check that it knows this node's AE title and address")
        if not association.is_established and association.rejected_contexts:
            raise _Unreachable("it takes none of the kinds of object that Demur sends")
        if not association.is_established:
            raise _Unreachable("it cannot be reached, or does not answer" + ", or TLS failed" * bool(tls))
        try:
            yield lambda content: _c_store(association, content)
        finally:
            association.release()

    @contextmanager
    def _web_client(self, address: str) -> Iterator[Store]:
        import httpx  # which a site without DICOMweb need not load

        def store(content: bytes) -> str:
            boundary = secrets.token_hex()
            kind = f'multipart/related; type="application/dicom"; boundary={boundary}'
            body = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + content
            body += f"\r\n--{boundary}--\r\n".encode()
            try:
                reply = client.post(f"{address}/studies", content=body, headers={"Content-Type": kind})
            except httpx.TransportError as error:
                cause = "its certificate is not trusted" if "CERTIFICATE_VERIFY" in str(error) else ""
                raise _Unreachable(cause or "it cannot be reached, or does not answer") from None
            if reply.status_code in (401, 403, 404):
                raise _Unreachable(f"it answers with HTTP status {reply.status_code}; check `to` and `authorization`")
            # A page that a proxy serves in its place has no such type, and is no proof of delivery.
            if "html" in reply.headers.get("content-type", "") or reply.status_code not in (200, 202):
                raise _Refused(f"it refused the object with HTTP status {reply.status_code}")
            if reply.status_code == 202 and _FAILURE_REASON in reply.text:
                raise _Refused("it lists the object among those that it could not store")
            return "HTTP status 202" * (reply.status_code == 202)

        assert self._tls is not None
        headers = {"Accept": "application/dicom+json", "Authorization": self.destination.authorization}
        with httpx.Client(
            headers={name: value for name, value in headers.items() if value},
            verify=self._tls,
            timeout=self.settings.timeout_seconds,
            trust_env=False,  # a proxy for the internet is no place for patients' data
        ) as client:
            yield store

    def _pause(self, failures: int) -> float:
        return min(2.0 ** min(failures, 10), self.settings.retry_seconds)

    def _note(self, trouble: str) -> None:
        """Only a change is logged, or a night's outage would fill the log."""
        if trouble and trouble != self._trouble:
            warn(f"could not deliver to {self.destination.to}: {trouble}. Results are kept, and tried again")
        elif self._trouble and not trouble:
            say(f"{self.destination.to} takes results again")
        self._trouble = trouble

    def _note_warning(self, warning: str) -> None:
        if warning and warning != self._warning:
            warn(f"{self.destination.to} took a result, but with {warning}; it may have changed it")
        self._warning = warning


def _c_store(association: Association, content: bytes) -> str:
    if not association.is_established:
        raise _Refused("it did not answer in time, or ended the association")
    try:
        with discreetly():
            reply = association.send_c_store(dcmread(io.BytesIO(content)))
    except ValueError:
        raise _Refused("it does not take this kind of object") from None
    except RuntimeError:
        reply = None
    if reply is None or "Status" not in reply:
        raise _Refused("it did not answer in time, or ended the association")
    category = code_to_category(reply.Status)
    if category not in ("Success", "Warning") and reply.Status != HAS_IT_ALREADY:
        raise _Refused(f"it refused the object with status {reply.Status:04X}")
    return f"the warning status {reply.Status:04X}" * (category == "Warning")
