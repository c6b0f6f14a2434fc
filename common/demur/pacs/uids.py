"""UIDs that are the same whenever they are made from the same facts."""

import json
import uuid

_NAMESPACE = uuid.UUID("7e77d6e5-3c0b-4c5e-9a57-0f6f2f0c1d52")


def derived_uid(*facts: object) -> str:
    """A name-based UUID in DICOM's form (PS3.5, B.2). The facts must be JSON."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, json.dumps(facts)).int}"
