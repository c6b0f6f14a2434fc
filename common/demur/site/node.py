"""The DICOM node that receives: C-ECHO and C-STORE."""

import logging
import socket
from collections.abc import Callable
from weakref import WeakKeyDictionary

from pydicom import Dataset, uid
from pynetdicom import AE, AllStoragePresentationContexts, _config, build_context, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from demur.site.settings import Node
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

_SERVED = {Verification, *(context.abstract_syntax for context in AllStoragePresentationContexts)}
_STORED, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
_REJECTED_FOR_GOOD, _BY_THE_USER, _CALLER_NOT_KNOWN = 0x01, 0x01, 0x03
_LARGEST_PDU = 1 << 20  # the default of 16 kB makes Python handle a radiograph in a thousand pieces


def new_entity(title: str) -> AE:
    """pynetdicom's own log quotes headers, so it is kept from every handler."""
    _config.LOG_HANDLER_LEVEL = "none"
    logging.getLogger("pynetdicom").propagate = False
    entity = AE(title)
    entity.maximum_pdu_size = _LARGEST_PDU
    return entity


def send_without_delay(event: evt.Event) -> None:
    """DICOM's small messages otherwise wait 40 ms each for the other side's delayed acknowledgement."""
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # type: ignore[union-attr]


class Receiver:
    """Listens from the moment that it is made. `on_arrival` is called after each object is stored."""

    def __init__(self, settings: Node, spool: Spool, on_arrival: Callable[[], None]) -> None:
        self.settings, self.spool, self.on_arrival = settings, spool, on_arrival
        self._bytes_received: WeakKeyDictionary[Association, int] = WeakKeyDictionary()
        self.entity = new_entity(settings.title)
        self.entity.maximum_associations = settings.most_associations
        self.entity.require_called_aet = bool(settings.callers)
        self.entity.add_supported_context(Verification)
        handlers: list = [
            (evt.EVT_CONN_OPEN, send_without_delay),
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

    def _admit(self, event: evt.Event) -> None:
        association = event.assoc
        title, address = _caller_of(association), association.requestor.address
        if self.settings.callers and not any(caller.matches(title, address) for caller in self.settings.callers):
            warn(f"rejected {title!r} at {address}, which is not among the callers in site.toml")
            association.acse.send_reject(_REJECTED_FOR_GOOD, _BY_THE_USER, _CALLER_NOT_KNOWN)
            association.kill()
            return
        # Offering every storage class up front would have pynetdicom copy thousands of UIDs for each association.
        asked = {context.abstract_syntax for context in association.requestor.requested_contexts}
        association.acceptor.supported_contexts = [build_context(str(each), [*SYNTAXES]) for each in asked & _SERVED]

    def _limit_size(self, event: evt.Event) -> None:
        """An object is held in memory until it is whole, so its size is checked as it comes."""
        before, limit = self._bytes_received.get(event.assoc, 0), self.settings.most_image_megabytes * MEGABYTE
        self._bytes_received[event.assoc] = before + len(event.data)
        if before <= limit < before + len(event.data):
            warn(f"aborted {_caller_of(event.assoc)!r}, which sent an object above {limit // MEGABYTE:,} MB")
            event.assoc.abort(block=False)

    def _store(self, event: evt.Event) -> Dataset:
        self._bytes_received[event.assoc] = 0
        caller, reply = _caller_of(event.assoc), Dataset()
        try:
            self.spool.store(event.encoded_dataset(), caller)
        except NotUnderstood as error:
            reply.Status, reply.ErrorComment = _CANNOT_UNDERSTAND, str(error)[:64]
            warn(f"refused an object from {caller!r}: {error}")
        except (NoRoom, DemurError, OSError) as error:
            reply.Status = _OUT_OF_RESOURCES
            reply.ErrorComment = str(error)[:64] if isinstance(error, NoRoom) else "it could not be written to the disk"
            warn(f"refused an object from {caller!r}: {error}")
        else:
            reply.Status = _STORED
            self.on_arrival()
        return reply


def _caller_of(association: Association) -> str:
    return str(getattr(association.requestor.primitive, "calling_ae_title", ""))
