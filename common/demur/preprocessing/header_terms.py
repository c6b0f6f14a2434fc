"""The many ways in which machines and radiographers write a body part or a view."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

SAYS_NOTHING = {"UNKNOWN", "UNSPECIFIED", "UNDEFINED", "OTHER", "NONE", "NA", "N/A", "DEFAULT"}


def words(text: str) -> str:
    """In capitals without accents, and with one space for whatever lies between two words."""
    letters = "".join(sign for sign in unicodedata.normalize("NFKD", text) if not unicodedata.combining(sign))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", letters.upper()))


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
        "UPPERLIMB": r"UP(?:PER|R)? ?(?:LIMB|EXM|EXT\w*)|EXTREMITY UPPER",
        "LOWERLIMB": r"(?:LOW(?:ER)?|LWR) ?(?:LIMB|EXM|EXT\w*)|EXTREMITY LOWER|(?:LONG|FULL|WHOLE) ?LEG",
        "THIGH": r"UPPER ?LEG|OBERSCHENKEL",
        "LOWERLEG": r"LOWER LEG|CALF|UNTERSCHENKEL",
        "UPPERARM": r"UPPER ARM|OBERARM",
        "FOREARM": r"(?:FORE|LOWER) ?ARM|UNTERARM",
        "TIBIAFIBULA": r"TIB ?FIB",
        "KNEE": rf"{_SIDE}KNEE(?:JOINT)?{_SIDE}|KNIE\w*|GENOUX?|RODILLA|GINOCCHI[OA]|JOELHO",
        "HIP": r"HIPJOINT|FEMORAL (?:HEAD|NECK)|HUE?FTE|HANCHE|CADERA",
        "ELBOW": r"RADIAL HEAD|ELL(?:EN)?BOGEN|COUDE|CODO",
        "SHOULDER": r"HUMERAL HEAD|ACROMIOCLAVICULAR|AC ?JOINT|SCHULTER|EPAULE|HOMBRO",
        "WRIST": r"SCAPHOID|CARPUS|HANDGELENK|POIGNET|MUNECA",
        "ANKLE": r"SPRUNGGELENK|CHEVILLE|TOBILLO",
        "FOOT": r"FEET|(?:FORE|MID|HIND)FOOT|FUSS|PIED",
        "HAND": r"MANO",
        "CALCANEUS": r"CALCANEUM|HEEL|OS CALCIS",
        "EXTREMITY": r"EXTREMITIES|EXTREM|LIMB",
        "EYE": r"RETINA|FUNDUS|MACULA|FOVEA|CHOROID|OPTIC (?:DIS[CK]|NERVE(?: HEAD)?)|ORBIT|AUGE",
        "CHEST": r"THORAX|TORAX|LUNG|CXR",
        "SPINE": r"[CTLS]{1,2}SPINE|CERVICAL|LUMBAR|LUMBOSACRAL",
        "ABDOMEN": r"ABDO?|KUB",
        "BREAST": r"MAMMO\w*",
        "TEETH": r"TOOTH|DENTAL",
        **dict.fromkeys(("ARM", "CLAVICLE", "FEMUR", "FIBULA", "FINGER", "HUMERUS", "LEG", "PATELLA"), ""),
        **dict.fromkeys(("RADIUS", "RADIUSULNA", "SCAPULA", "THUMB", "TIBIA", "TOE", "ULNA"), ""),
        **dict.fromkeys(("BRAIN", "COCCYX", "CORNEA", "FACE", "HEAD", "JAW", "MANDIBLE", "NECK", "PELVIS"), ""),
        **dict.fromkeys(("RIB", "SACRUM", "SKIN", "SKULL", "STERNUM"), ""),
    }
)

FRONTAL_VIEWS = {"AP", "PA"}
VIEWS = Vocabulary(
    {
        "BILATERAL": r"BI LAT(?:ERAL)?",  # no view, and above all not a lateral one
        "OBLIQUE": r"(?:(?:AP|PA|FRONTAL|LATERAL|MEDIAL|(?:ANTERO|POSTERO) \w+) )?(?:OBL|OBLIQUE)|[LR][APL]O|SCHRAE?G",
        "AXIAL": r"TANGENTIAL|TAN|SKYLINE|SUNRISE|MERCHANT",
        "AP": r"A P|ANTERO ?POSTERIOR|ANTERIOR POSTERIOR|FRONTAL",
        "PA": r"P A|POSTERO ?ANTERIOR|POSTERIOR ANTERIOR|ROSENBERG|SCHUSS",
        "LL": r"LEFT LAT(?:ERAL)?|LLAT|LLD",
        "RL": r"RIGHT LAT(?:ERAL)?|RLAT|RLD",
        "LATERAL": r"X?LAT|ML|LM|MEDIO ?LATERAL|LATERO ?MEDIAL|LATERALE|SAGITTAL|SEITL(?:ICH)?|PROFIL|PERFIL",
    }
)
LATERAL_VIEWS = {"LL", "RL", "LATERAL"}
