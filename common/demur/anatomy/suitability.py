"""The many ways in which machines and radiographers write a body part or a view."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydicom.datadict import dictionary_description, tag_for_keyword
from pydicom.uid import UID

from demur.bundle.folder import Bundle
from demur.imaging.dicom_header import words
from demur.imaging.picture import Header
from demur.system.errors import DemurError

SAYS_NOTHING = {"UNKNOWN", "UNSPECIFIED", "UNDEFINED", "OTHER", "NONE", "NA", "N/A", "DEFAULT"}


@dataclass(frozen=True)
class Vocabulary:
    """For each of DICOM's defined terms, a regular expression for its other spellings. Earlier terms match first."""

    spellings: Mapping[str, str]

    def terms_in(self, text: str, also: Iterable[str] = ()) -> list[str]:
        """The terms that `text` names, in whole words. `also` are terms to look for that the vocabulary may lack."""
        rest, found = words(text), []
        if not rest:
            return []
        unknown = {term: re.escape(words(term)) for term in also if term not in self.spellings and words(term)}
        for term, spelling in (*unknown.items(), *self.spellings.items()):
            rest, matches = re.subn(rf"\b(?:{spelling or term}|{re.escape(term)})S?\b", "|", rest)
            if matches:
                found.append(term)
        return found


_SIDE = "(?:[LR]T?|LEFT|RIGHT|BOTH)?"
BODY_PARTS = Vocabulary(
    {
        # Phrases come before the words in them.
        "UPPERLIMB": r"UP(?:PER|R)? ?(?:LIMB|EXM|EXT\w*)|EXTREMITY UPPER|MI?EMBR[EO]S? SUP\w*",
        "LOWERLIMB": r"(?:LOW(?:ER)?|LWR) ?(?:LIMB|EXM|EXT\w*)|EXTREMITY LOWER|(?:LONG|FULL|WHOLE) ?LEG|"
        r"MI?EMBR[EO]S? INF\w*",
        "THIGH": r"UPPER ?LEG|OBERSCHENKEL|CUISSE|MUSLO",
        "LOWERLEG": r"LOWER LEG|CALF|UNTERSCHENKEL",
        "UPPERARM": r"UPPER ARM|OBERARM|(?<!AVANT )BRAS|BRAZO",
        "FOREARM": r"(?:FORE|LOWER) ?ARM|UNTERARM|AVANT BRAS|ANTEBRAZO",
        "TIBIAFIBULA": r"TIB ?FIB",
        "KNEE": rf"{_SIDE}KNEE(?:JOINT)?{_SIDE}|KNIE\w*|GENOUX?|RODILLA|GINOCCHI[OA]|JOELHO",
        "HIP": r"HIPJOINT|FEMORAL (?:HEAD|NECK)|HUE?FTE|HANCHE|CADERA",
        "ELBOW": r"RADIAL HEAD|ELL(?:EN)?BOGEN|COUDE|CODO",
        "SHOULDER": r"HUMERAL HEAD|ACROMIOCLAVICULAR|AC ?JOINT|SCHULTER|EPAULE|HOMBRO",
        "WRIST": r"SCAPHOID|CARPUS|HANDGELENK|POIGNET|MUNECA",
        "ANKLE": r"SPRUNGGELENK|CHEVILLE|TOBILLO",
        "FOOT": r"FEET|(?:FORE|MID|HIND)FOOT|FUSS|PIED|(?<!DE )(?<!EN )PIE",
        "HAND": r"MANO|MAIN",
        "CALCANEUS": r"CALCANEUM|HEEL|OS CALCIS",
        "EXTREMITY": r"EXTREMITIES|EXTREM|LIMB",
        "EYE": r"RETINA|FUNDUS|MACULA|FOVEA|CHOROID|OPTIC (?:DIS[CK]|NERVE(?: HEAD)?)|ORBIT|AUGE|OEIL|YEUX|OJO",
        "CHEST": r"THORAX|TORAX|LUNG|CXR|POUMON|PULMON(?:ES)?",
        "SPINE": r"[CTLS]{1,2}SPINE|CERVICAL|LUMBAR|LUMBOSACRAL|RACHIS|COLUMNA",
        "ABDOMEN": r"ABDO?|KUB",
        "BREAST": r"MAMMO\w*",
        "TEETH": r"TOOTH|DENTAL",
        "LEG": r"JAMBE|PIERNA",
        "PATELLA": r"ROTUL[EA]",
        "FINGER": r"DOIGT|DEDO",
        "CLAVICLE": r"CLAVICUL[EA]",
        "PELVIS": r"BASSIN|BECKEN",
        "SKULL": r"CRANEO?",
        "FACIALBONES": r"FACIAL(?: BONE)?",  # "face" is French for a frontal view
        **dict.fromkeys(("ARM", "FEMUR", "FIBULA", "HUMERUS"), ""),
        **dict.fromkeys(("RADIUS", "RADIUSULNA", "SCAPULA", "THUMB", "TIBIA", "TOE", "ULNA"), ""),
        **dict.fromkeys(("BRAIN", "COCCYX", "CORNEA", "HEAD", "JAW", "MANDIBLE", "NECK"), ""),
        **dict.fromkeys(("RIB", "SACRUM", "SKIN", "STERNUM"), ""),
    }
)

FRONTAL_VIEWS = {"AP", "PA"}
VIEWS = Vocabulary(
    {
        "BILATERAL": r"BI LAT(?:ERAL)?",  # no view, and above all not a lateral one
        "OBLIQUE": r"(?:(?:AP|PA|FRONTAL|LATERAL|MEDIAL|(?:ANTERO|POSTERO) \w+) )?(?:OBL|OBLIQUE)|[LR][APL]O|SCHRAE?G|"
        r"OBLICU[AO]|TROIS QUART",
        "AXIAL": r"TANGENTIAL|TAN|SKYLINE|SUNRISE|MERCHANT|AXIALE|DEFILE|FEMORO ?PATELLAIRE",
        "AP": r"A P|ANTERO ?POSTERI(?:OR|EURE?)|ANTERIOR POSTERIOR|FRONTALE?|FACE|FRENTE|F P",
        "PA": r"P A|POSTERO ?ANTERI(?:OR|EURE?)|POSTERIOR ANTERIOR|ROSENBERG|SCHUSS",
        "LL": r"LEFT LAT(?:ERAL)?|LLAT|LLD",
        "RL": r"RIGHT LAT(?:ERAL)?|RLAT|RLD",
        "LATERAL": r"X?LAT|ML|LM|MEDIO ?LATERAL|LATERO ?MEDIAL|LATERALE|SAGITTAL|SEITL(?:ICH)?|PROFIL|PERFIL",
    }
)
LATERAL_VIEWS = {"LL", "RL", "LATERAL"}


_ADULT = 18
_DESCRIPTIONS = ("SeriesDescription", "ProtocolName", "StudyDescription")
_REGIONS = {"CLAVICLE": "SHOULDER", "SCAPULA": "SHOULDER", "PELVIS": "HIP"}
_MODALITY_SPELLINGS = {"DR": "DX", "XR": "DX"}
_MODALITY_OF_SOP_CLASS = {"CT Image": "CT", "MR Image": "MR", "Ultrasound": "US", "Mammography": "MG"}
_QUALITY_CONTROL = re.compile(r"\b(PHANTOM|QC|QA|QUALITY (CONTROL|ASSURANCE)|FLAT ?FIELD)\b")


@dataclass(frozen=True)
class Suitability:
    """The images that a bundle reads. An image is not held to what its header leaves unsaid.

    Args:
        values: for a DICOM keyword, the values that suit, in capitals.
        minimum_age: of the patient, in years.
    """

    values: Mapping[str, Sequence[str]] = field(default_factory=dict)
    minimum_age: float = 0

    @classmethod
    def of(cls, bundle: Bundle) -> "Suitability":
        return cls.from_metadata(bundle.metadata, bundle.config("metadata"))

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], path: str | Path) -> "Suitability":
        """From `dicom_images` and `minimum_age` of the metadata in the file `path`."""
        rules = metadata.get("dicom_images", {})
        if not isinstance(rules, dict) or not all(tag_for_keyword(k) and isinstance(v, list) for k, v in rules.items()):
            raise DemurError(
                f"{path}: dicom_images must give a list of values for each DICOM keyword, as in "
                '{"Modality": ["CR", "DX"]}'
            )
        age = metadata.get("minimum_age", _ADULT if _is_for_adults(metadata) else 0)
        if isinstance(age, bool) or not isinstance(age, int | float) or not age >= 0:
            raise DemurError(f"{path}: minimum_age is {age!r}, but must be a number of years, such as 18, or 0 for any")
        return cls({keyword: [str(v).strip().upper() for v in values] for keyword, values in rules.items()}, age)

    def objection(self, header: Header) -> str:
        """Why the image does not suit, as a clause that starts in lower case; "" if it does."""
        return (
            self._not_a_patients_image(header)
            or self._other_modality(header)
            or self._other_body_part(header)
            or self._other_view(header)
            or self._other_value(header)
            or self._too_young(header)
            or header.doubt
        )

    def _not_a_patients_image(self, header: Header) -> str:
        if header.is_own_result:
            return "it is one of Demur's own results"
        if "FOR PROCESSING" in words(f"{header.text('PresentationIntentType')} {_sop_class(header)}"):
            return "it is raw detector data, not meant for display"
        described = words(" ".join(map(header.text, ("BodyPartExamined", "SeriesDescription", "StudyDescription"))))
        flags = header.text("QualityControlImage"), header.text("QualityControlSubject")
        if "YES" in flags or ("NO" not in flags and _QUALITY_CONTROL.search(described)):
            return "it is a quality-control image, not a patient's"
        admitted = header.text("SOPClassUID") in self.values.get("SOPClassUID", ())
        if _is_capture(header) and not _is_first_hand(header) and not admitted:
            return "it is a secondary capture, such as a screenshot or another program's result; use the original image"
        return ""

    def _other_modality(self, header: Header) -> str:
        implied = [modality for name, modality in _MODALITY_OF_SOP_CLASS.items() if name in _sop_class(header)]
        modality, suitable = header.text("Modality") or "".join(implied), self.values.get("Modality")
        if suitable is None or not modality or {modality, _MODALITY_SPELLINGS.get(modality)} & set(suitable):
            return ""
        if modality in ("OT", "SC") and _is_capture(header):  # "other": film digitisers and cameras name no modality
            return ""
        return self._mismatch("Modality", modality, "Modality")

    def _other_body_part(self, header: Header) -> str:
        """A description counts only where no attribute names the part, and only for the parts that are known."""
        if (suitable := self.values.get("BodyPartExamined")) is None:
            return ""
        named: set[str] = set()
        for keyword in ("BodyPartExamined", "AnatomicRegionSequence"):
            if (text := header.text(keyword)) and text not in SAYS_NOTHING:
                parts = BODY_PARTS.terms_in(text, suitable)
                if keyword == "AnatomicRegionSequence" and "LOWERLEG" in parts:  # the code that goes with LEG
                    parts.append("LEG")
                if text not in suitable and not set(parts) & set(suitable):
                    return self._mismatch(keyword, text, "BodyPartExamined")
                named.update(parts)
        if named - {"EXTREMITY"}:
            return ""
        for keyword in _DESCRIPTIONS:
            if parts := BODY_PARTS.terms_in(header.text(keyword), suitable):
                suits = set(parts) & set(suitable)
                return "" if suits else self._mismatch(keyword, parts[0], "BodyPartExamined", "says")
        return ""

    def _other_view(self, header: Header) -> str:
        """Codes outrank free text. A series called "AP and lateral" holds both, so one suitable view is enough."""
        if (listed := self.values.get("ViewPosition")) is None:
            return ""
        suitable = {*listed, *(view for text in listed for view in VIEWS.terms_in(text))}
        if suitable & LATERAL_VIEWS:
            suitable.add("LATERAL")
        stated = False
        for keyword in ("ViewPosition", "ViewCodeSequence", "SeriesDescription", "ProtocolName"):
            if stated and keyword in ("SeriesDescription", "ProtocolName"):  # these may serve every view of a study
                break
            text = header.text(keyword)
            views = [view for view in VIEWS.terms_in(text, listed) if view != "BILATERAL"]
            if keyword == "ViewPosition" and text and text not in SAYS_NOTHING and not set(views) & suitable:
                return self._mismatch(keyword, text, "ViewPosition")
            if views and not set(views) & suitable:
                return self._mismatch(keyword, views[0], "ViewPosition", "says")
            stated = stated or bool(views)
        front_to_back = any(axis[:1] in ("A", "P") for axis in header.text("PatientOrientation").split("\\"))
        if front_to_back and not stated and suitable <= FRONTAL_VIEWS:
            return self._mismatch("PatientOrientation", "LATERAL", "ViewPosition", "says")
        return ""

    def _other_value(self, header: Header) -> str:
        for keyword, suitable in self.values.items():
            text = "" if keyword in ("Modality", "BodyPartExamined", "ViewPosition") else header.text(keyword)
            if text and _values(text) not in map(_values, suitable):
                return self._mismatch(keyword, text, keyword)
        return ""

    def _too_young(self, header: Header) -> str:
        if header.age is not None and header.age < self.minimum_age:
            return (
                f"the patient is a child, aged {int(header.age)}, but this bundle's minimum age is {self.minimum_age:g}"
            )
        return ""

    def _mismatch(self, keyword: str, found: str, rule: str, verb: str = "is") -> str:
        name = dictionary_description(keyword).removesuffix(" Sequence")
        return f"its {name} {verb} {found}, but this bundle reads {', '.join(self.values[rule])}"


def _is_for_adults(metadata: Mapping[str, Any]) -> bool:
    """For metadata with no `minimum_age`: osteoarthritis is graded in adults, and ODIR-5K's patients are adults."""
    return metadata.get("name") == "knee_kl" or str(metadata.get("data_source")).startswith("ODIR-5K")


def parts_named(header: Header) -> set[str]:
    """The body parts that a header's first telling attribute names, and the regions that they lie in, in lower case."""
    for keyword in ("BodyPartExamined", "AnatomicRegionSequence", *_DESCRIPTIONS):
        if parts := set(BODY_PARTS.terms_in(header.text(keyword))) - {"EXTREMITY", "UPPERLIMB", "LOWERLIMB"}:
            return {name.lower() for part in parts for name in (part, _REGIONS.get(part, part))}
    return set()


def _values(text: str) -> list[str]:
    """An attribute's values, whether a backslash parts them or they are written as a list."""
    return re.findall(r"[\w.+-]+", text)


def _sop_class(header: Header) -> str:
    return UID(header.text("SOPClassUID"), validation_mode=0).name


def _is_capture(header: Header) -> bool:
    return "Secondary Capture" in _sop_class(header) or header.text("Modality") == "SC"


def _is_first_hand(header: Header) -> bool:
    """Whether a secondary capture came from a film digitiser or a camera, and was not made from another image."""
    conversion, origin = header.text("ConversionType"), header.text("ImageType").partition("\\")[0]
    if header.text("SourceImageSequence") or conversion in ("SYN", "DRW", "SD"):  # synthetic, drawing, document
        return False
    if conversion == "DF":  # digitised film
        return True
    if conversion in ("DI", "DV"):  # digital interface, digitised video
        return origin != "DERIVED"
    return origin == "ORIGINAL" and header.text("Modality") in ("OP", "XC")
