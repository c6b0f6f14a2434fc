"""SNOMED CT's codes for the part of the body that an answer is about (DICOM PS3.16, annex L)."""

from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur.anatomy.suitability import BODY_PARTS
from demur.imaging.dicom_header import text

SIDES = {"L": codes.SCT.Left, "R": codes.SCT.Right}
_PARTS = {
    **{term: term.capitalize() for term in ("KNEE", "HIP", "SHOULDER", "HAND", "FINGER", "FOREARM", "HUMERUS")},
    **{term: term.capitalize() for term in ("FEMUR", "THIGH", "FOOT", "TOE", "CLAVICLE", "PELVIS", "CHEST", "EYE")},
    **{term: f"{term.capitalize()}Joint" for term in ("WRIST", "ELBOW", "ANKLE")},
    **{"LEG": "LowerLeg", "LOWERLEG": "LowerLeg", "UPPERARM": "UpperArm", "EXTREMITY": "Extremity"},
    **{"UPPERLIMB": "UpperLimb", "LOWERLIMB": "LowerLimb"},
}


def body_part(header: Dataset, found: str = "") -> Code:
    """That which the model `found` on the image, such as "knee", or else that which the header names."""
    regions = [text(item, "CodeMeaning") for item in header.get("AnatomicRegionSequence") or ()]
    photographed = "EYE" if text(header, "Modality") == "OP" else ""
    for name in (found, text(header, "BodyPartExamined"), *regions, photographed):
        if known := [term for term in BODY_PARTS.terms_in(name) if term in _PARTS]:
            return getattr(codes.SCT, _PARTS[known[0]])
    return codes.SCT.AnatomicalStructure
