"""Takes results from the ledger's outbox to the PACS, and tries again until it has them."""

import io
import time
from collections.abc import Sequence

from pydicom import dcmread, uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category
from sqlalchemy import select, update

from demur.imaging.dicom_header import discreetly
from demur.site.folder import Site
from demur.site.node import new_entity, send_without_delay
from demur.site.schema import Delivery, Report
from demur.site.settings import Destination
from demur.site.worklist import awaits_blind_read
from demur.system.console import say, warn

_OBJECTS_IN_AN_ASSOCIATION = 100
_CONTEXTS = [
    build_context(kind, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
    for kind in (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage)
]


class Sender:
    """An object whose success was never heard is sent again. It has the same UID, so the PACS keeps one."""

    def __init__(self, site: Site, destination: Destination) -> None:
        self.ledger, self.settings, self.destination = site.ledger, site.settings.results, destination
        self.entity = new_entity(site.settings.node.title)
        timeout = self.settings.timeout_seconds
        self.entity.connection_timeout = self.entity.acse_timeout = self.entity.dimse_timeout = timeout
        self.entity.network_timeout = timeout
        self._failures_to_connect = 0
        self._connect_after = 0.0
        self._trouble = ""

    def send_due(self) -> bool:
        """Send what is due, in one association. Return whether anything was delivered."""
        if time.time() < self._connect_after or not (due := self._due()):
            return False
        began, place = time.time(), self.destination
        try:
            association = self.entity.associate(
                place.host, place.port, _CONTEXTS, place.title, evt_handlers=[(evt.EVT_CONN_OPEN, send_without_delay)]
            )
        except OSError:  # its name does not resolve
            return self._not_connected(due, began, "its host name is not known")
        if not association.is_established:
            return self._not_connected(due, began, _why_not(association))
        self._failures_to_connect = 0
        try:
            return sum(self._send(association, delivery) for delivery in due if association.is_established) > 0
        finally:
            association.release()

    def _due(self) -> Sequence[Delivery]:
        """In the order of their times, so that an object that is always refused holds up no other."""
        query = select(Delivery).where(Delivery.due <= time.time()).order_by(Delivery.due)
        if self.settings.hold_until_read:
            query = query.join(Report).where(~awaits_blind_read())
        with self.ledger.reading() as session:
            return session.scalars(query.limit(_OBJECTS_IN_AN_ASSOCIATION)).all()

    def _send(self, association: Association, delivery: Delivery) -> bool:
        began = time.time()
        with self.ledger.reading() as session:
            content = session.scalar(select(Delivery.content).where(Delivery.id == delivery.id))
        error = _store(association, content or b"")
        outcome: dict[str, object] = {"attempts": delivery.attempts + 1, "error": error}
        if error:
            outcome["due"] = began + self._pause(delivery.attempts)
        else:
            outcome |= {"due": None, "content": None, "sent_at": time.time(), "sent_to": str(self.destination)}
        with self.ledger.writing() as session:
            session.execute(update(Delivery).where(Delivery.id == delivery.id).values(outcome))
        self._note(error)
        return not error

    def _not_connected(self, due: Sequence[Delivery], began: float, error: str) -> bool:
        self._connect_after = began + self._pause(self._failures_to_connect)
        self._failures_to_connect += 1
        with self.ledger.writing() as session:
            tried = update(Delivery).where(Delivery.id.in_([delivery.id for delivery in due]))
            session.execute(tried.values(attempts=Delivery.attempts + 1, error=error))
        self._note(error)
        return False

    def _pause(self, failures: int) -> float:
        return min(2.0 ** min(failures, 10), self.settings.retry_seconds)

    def _note(self, trouble: str) -> None:
        """Only a change is logged, or a night's outage would fill the log."""
        if trouble and trouble != self._trouble:
            warn(f"could not deliver to {self.destination}: {trouble}. Results are kept, and tried again")
        elif self._trouble and not trouble:
            say(f"{self.destination} takes results again")
        self._trouble = trouble


def _store(association: Association, content: bytes) -> str:
    """Why the PACS did not take the object; "" if it did, even with a warning."""
    try:
        with discreetly():
            reply = association.send_c_store(dcmread(io.BytesIO(content)))
    except ValueError:
        return "it does not take this kind of object"
    except RuntimeError:
        return "it ended the association"
    if "Status" not in reply:
        return "it did not answer in time, or ended the association"
    taken = code_to_category(reply.Status) in ("Success", "Warning")
    return "" if taken else f"it refused the object with status {reply.Status:04X}"


def _why_not(association: Association) -> str:
    if association.is_rejected:
        return "it rejected the association; check that it knows this node's AE title and address"
    if association.rejected_contexts:
        return "it takes neither structured reports nor secondary captures"
    return "it cannot be reached, or does not answer"
