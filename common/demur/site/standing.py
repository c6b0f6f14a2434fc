"""How far the promise covers a study at this site, and so what chance the study has of a blind read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.evaluation.monitoring import WINDOW, Drift
from demur.results.record import ImageResult, Validity, devices_of
from demur.results.wording import ELSEWHERE, HERE, VOID
from demur.site.schema import PERSON, AuditedDevice, Change, Report, Study
from demur.site.settings import Audit
from demur.uncertainty.calibration import Calibration

SHADOW = "The model is on trial at this site, and has not been commissioned. A person reads every study."
SUSPENDED = "The model has been suspended at this site, so this result is void. A person reads every study."
SHIFTED = (
    "The latest images from this device differ from those that the model was calibrated on, as another site's do. The "
    "stated error rates do not apply to them, so a person reads every one."
)
NEW_DEVICE = (
    "The calibration never saw this device. Until audits show that every promise holds on it, its results are void."
)
DRIFTED = "The monitor has noticed a change in this device's images, so more of them are being audited."


@dataclass(frozen=True)
class Standing(Validity):
    audit_chance: float = 1.0
    new_device: bool = False


def distance_of(images: Sequence[ImageResult]) -> float | None:
    """That of a study's first gradable region, which stands for it in the monitor."""
    return next((region.distance for image in images for region in image.regions if region.gradable), None)


class Standings:
    """The site's rule for validity. It judges each study with the window of patients that came before it.

    Args:
        drift: the monitor's present warnings.
    """

    def __init__(
        self, session: Session, change: Change, calibration: Calibration, audit: Audit, drift: Sequence[Drift]
    ) -> None:
        self.session, self.change, self.calibration, self.audit = session, change, calibration, audit
        self.drifting = {each.device for each in drift}
        audited = session.scalars(select(AuditedDevice.device).where(AuditedDevice.change_id == change.id))
        self.known_devices = {"", *calibration.devices, *audited}
        self._windows: dict[str, dict[str, float]] = {}

    def __call__(self, studies: Sequence[Sequence[ImageResult]]) -> list[Standing]:
        of_these = select(Study.uid, PERSON).where(Study.uid.in_([images[0].study for images in studies]))
        people = dict(self.session.execute(of_these).all())
        return [
            self._of(people.get(own[0].study) or own[0].study, devices_of(own), distance_of(own)) for own in studies
        ]

    def _of(self, patient: str, devices: Sequence[str], distance: float | None) -> Standing:
        if self.change.state == "suspended":
            return Standing(VOID, [SUSPENDED])
        if distance is not None:
            window = self.window(devices[0])
            window.pop(patient, None)
            window[patient] = distance
        shifted = self.is_shifted(devices[0])
        if self.change.state == "shadow":
            return Standing(VOID, [SHADOW, SHIFTED]) if shifted else Standing(ELSEWHERE, [SHADOW])
        if not self.known_devices.issuperset(devices):
            return Standing(VOID, [NEW_DEVICE], new_device=True)
        if shifted:
            return Standing(VOID, [SHIFTED])
        if self.drifting.intersection(devices):
            return Standing(HERE, [DRIFTED], max(self.audit.share, self.audit.share_after_warning))
        return Standing(HERE, [], self.audit.share)

    def is_shifted(self, device: str) -> bool:
        distances, detector = list(self.window(device).values())[-WINDOW:], self.calibration.detector
        return detector is not None and detector.is_shifted(np.array(distances), [device])

    def window(self, device: str) -> dict[str, float]:
        """A distance for each of the device's latest patients, the oldest first."""
        if device not in self._windows:
            own = (Report.change_id == self.change.id) & (Report.device == device) & Report.distance.is_not(None)
            query = select(PERSON, Study.uid, Report.distance).join(Report).where(own)
            latest = self.session.execute(query.order_by(Report.id.desc()).limit(2 * WINDOW)).all()
            self._windows[device] = {patient or study: distance or 0.0 for patient, study, distance in reversed(latest)}
        return self._windows[device]
