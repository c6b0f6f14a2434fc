"""The DICOM node that receives: C-ECHO and C-STORE, over TCP or TLS."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, _config, build_context, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from demur.pacs.objects import IMPLEMENTATION_NAME, IMPLEMENTATION_UID
from demur.site.settings import tls_context
from demur.site.spool import MEGABYTE, NoRoom, NotUnderstood, Spool
from demur.system.console import warn
from demur.system.errors import DemurError

SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian),
    *(uid.ExplicitVRBigEndian, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless),
    *(uid.RLELossless, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K),
    *(uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit),
)
"""In the order of preference: the lossy ones come last, so that no sender discards detail for this node's sake."""

STORED, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
STATUSES = {
    STORED: "The object and its entry in the ledger are on the disk. Or it is not needed: one of Demur's own results, "
    "a withdrawn object, or an image of a modality that no bundle reads",
    OUT_OF_RESOURCES: "The disk is nearly full, or it or the database cannot be written. Send the object again later",
    CANNOT_UNDERSTAND: "Its header is damaged or lacks a UID, it inflates beyond the size limit, or its study is full. "
    "Sending it again will not help",
}
LARGEST_PDU = 1 << 20  # the default of 16 kB makes Python handle a radiograph in a thousand pieces
SECONDS_TO_ASK = 10
"""How long a connection may stay open without asking for an association."""

_SERVED = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
_NOT_A_CALLER, _TOO_MANY = (0x01, 0x01, 0x03), (0x02, 0x03, 0x02)  # result, source and reason (PS3.8, 9.3.4)
_SECONDS_BETWEEN_REPEATS = 60


def new_entity(title: str) -> AE:
    """pynetdicom's own log quotes headers, so it is kept from every handler."""
    _config.LOG_HANDLER_LEVEL = "none"
    logging.getLogger("pynetdicom").propagate = False
    entity = AE(title)
    entity.maximum_pdu_size = LARGEST_PDU
    entity.implementation_class_uid, entity.implementation_version_name = IMPLEMENTATION_UID, IMPLEMENTATION_NAME
    return entity


def send_without_delay(event: evt.Event) -> None:
    """DICOM's small messages otherwise wait 40 ms each for the other side's delayed acknowledgement."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[union-attr]


class Inbox:
    """Stores what comes by C-STORE or by STOW-RS. `on_arrival` is called after each object."""

    def __init__(self, spool: Spool, on_arrival: Callable[[], None]) -> None:
        self.spool, self.on_arrival = spool, on_arrival
        self._warned: dict[str, float] = {}

    def take(self, content: bytes, caller: str) -> tuple[int, str, tuple[str, str] | None]:
        """One of `STATUSES`, a comment on a failure, and the class and the UID of an object that was stored."""
        try:
            uids = self.spool.store(content, caller)
        except NotUnderstood as error:
            self.warn(f"refused an object from {caller!r}: {error}")
            return CANNOT_UNDERSTAND, str(error), None
        except (NoRoom, DemurError, OSError) as error:
            self.warn(f"refused an object from {caller!r}: {error}")
            return OUT_OF_RESOURCES, str(error) if isinstance(error, NoRoom) else "it could not be written", None
        self.on_arrival()
        return STORED, "", uids

    def warn(self, message: str) -> None:
        """Once a minute, or a sender that keeps trying would fill the log."""
        now = time.monotonic()
        self._warned = {said: at for said, at in list(self._warned.items()) if now - at < _SECONDS_BETWEEN_REPEATS}
        if self._warned.setdefault(message, now) == now:
            warn(message)


class Receiver:
    """Listens from the moment that it is made."""

    def __init__(self, inbox: Inbox) -> None:
        site = inbox.spool.site
        self.inbox, self.settings = inbox, (settings := site.settings.node)
        files = settings.certificate, settings.key, settings.authorities
        self._tls = tls_context(site.root, True, *files) if settings.certificate else None
        self._bytes_received: WeakKeyDictionary[Association, int] = WeakKeyDictionary()
        self._admitted: list[Association] = []
        self._admitting = threading.Lock()
        self.entity = new_entity(settings.title)
        self.entity.maximum_associations = sys.maxsize  # it would count a health check's connections, long closed
        self.entity.acse_timeout = SECONDS_TO_ASK
        self.entity.require_called_aet = bool(settings.callers)
        self.entity.add_supported_context(Verification)
        handlers: list = [
            (evt.EVT_CONN_OPEN, send_without_delay),
            (evt.EVT_CONN_OPEN, self._shake_hands),
            (evt.EVT_CONN_OPEN, self._limit_pdus),
            (evt.EVT_REQUESTED, self._admit),
            (evt.EVT_DATA_RECV, self._limit_size),
            (evt.EVT_C_STORE, self._store),
        ]
        try:
            server = self.entity.start_server((settings.host, settings.port), block=False, evt_handlers=handlers)
        except OSError as error:
            raise DemurError(
                f"the DICOM node cannot listen on {settings.host}:{settings.port}: {error.strerror}. Choose another "
                "host or port under [node] in site.toml"
            ) from error
        assert server is not None
        self.port: int = server.server_address[1]

    def close(self) -> None:
        self.entity.shutdown()

    def _shake_hands(self, event: evt.Event) -> None:
        """In the connection's own thread. pynetdicom does it in the listener's, where one silent caller stops all."""
        if self._tls is None:
            return
        transport = event.assoc.dul.socket
        assert transport is not None and transport.socket is not None
        transport.socket.settimeout(SECONDS_TO_ASK)
        transport.socket = self._tls.wrap_socket(transport.socket, server_side=True, do_handshake_on_connect=False)
        try:
            transport.socket.do_handshake()
            transport.socket.settimeout(self.entity.network_timeout)
        except OSError as error:
            if "EOF" not in (reason := str(getattr(error, "reason", None) or "EOF")):  # else it is a health check
                self.inbox.warn(f"rejected a caller at {event.assoc.requestor.address}, since TLS failed: {reason}")
            transport.socket.close()

    def _limit_pdus(self, event: evt.Event) -> None:
        """pynetdicom takes in a whole PDU, of whatever length its sender states, before `_limit_size` hears of it."""
        transport, limit = event.assoc.dul.socket, max(self.settings.most_image_megabytes * MEGABYTE, LARGEST_PDU)
        assert transport is not None
        receive = transport.recv
        transport.recv = lambda nr_bytes: receive(nr_bytes) if nr_bytes <= limit else bytearray()  # type: ignore[method-assign]

    def _admit(self, event: evt.Event) -> None:
        association = event.assoc
        title, address = _caller_of(association), association.requestor.address
        if self.settings.callers and not any(caller.matches(title, address) for caller in self.settings.callers):
            self.inbox.warn(f"rejected {title!r} at {address}, which is not among the callers in site.toml")
            return _reject(association, _NOT_A_CALLER)
        with self._admitting:
            self._admitted = [each for each in self._admitted if each.is_alive()]
            has_room = len(self._admitted) < self.settings.most_associations
            self._admitted += [association] * has_room
        if not has_room:
            return _reject(association, _TOO_MANY)
        # Offering every storage class up front would have pynetdicom copy thousands of UIDs for each association.
        asked = {context.abstract_syntax for context in association.requestor.requested_contexts}
        association.acceptor.supported_contexts = [build_context(str(each), [*SYNTAXES]) for each in asked & _SERVED]

    def _limit_size(self, event: evt.Event) -> None:
        """An object is held in memory until it is whole, so its size is checked as it comes."""
        before, limit = self._bytes_received.get(event.assoc, 0), self.settings.most_image_megabytes * MEGABYTE
        self._bytes_received[event.assoc] = before + len(event.data)
        if before <= limit < before + len(event.data):
            self.inbox.warn(f"aborted {_caller_of(event.assoc)!r}, which sent an object above {limit // MEGABYTE:,} MB")
            event.assoc.abort(block=False)

    def _store(self, event: evt.Event) -> Dataset:
        self._bytes_received[event.assoc] = 0
        reply = Dataset()
        reply.Status, comment, _ = self.inbox.take(event.encoded_dataset(), _caller_of(event.assoc) or "?")
        if comment:
            reply.ErrorComment = comment[:64]
        return reply


def _reject(association: Association, why: tuple[int, int, int]) -> None:
    association.acse.send_reject(*why)
    association.kill()


def _caller_of(association: Association) -> str:
    return str(getattr(association.requestor.primitive, "calling_ae_title", ""))
