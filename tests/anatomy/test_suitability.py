import json
from dataclasses import asdict

import numpy as np
import pydicom
import pytest
from pydicom import uid

from demur.anatomy.suitability import Suitability, parts_named
from demur.bundle.folder import Bundle
from demur.imaging import Header, read_image
from demur.imaging.dicom_header import header_of
from demur.system.errors import DemurError
from samples import STORED, dicom, save_dicom

PIXELS = np.eye(4, dtype=np.uint8)
CAPTURE = {"SOPClassUID": uid.SecondaryCaptureImageStorage}


def coded(value, meaning="", scheme="SCT"):
    item = pydicom.Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = value, scheme, meaning
    return [item]


def objection(bundle, **tags):
    metadata = bundle if isinstance(bundle, dict) else Bundle.find(bundle).metadata
    with pydicom.config.disable_value_validation():
        return Suitability.from_metadata(metadata, "metadata.json").objection(header_of(dicom(PIXELS, **tags)))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"Modality": "CT"}, "its Modality is CT, but this bundle reads CR, DX, RG"),
        ({"SOPClassUID": uid.MRImageStorage}, "Modality is MR"),
        ({"BodyPartExamined": "CHEST"}, "Body Part Examined is CHEST"),
        ({"BodyPartExamined": "UPPER EXTREMITY"}, "Body Part Examined"),
        ({"AnatomicRegionSequence": coded("T-D3000", "Brustkorb", "SRT")}, "Anatomic Region is"),
        ({"AnatomicRegionSequence": coded("85562004")}, "Anatomic Region is HAND"),
        ({"BodyPartExamined": "EXTREMITY", "SeriesDescription": "Hand PA"}, "Series Description says HAND"),
        ({"StudyDescription": "XR Thorax"}, "Study Description says CHEST"),
        ({"ViewPosition": "LL"}, "View Position is LL"),
        ({"ViewPosition": "AP OBLIQUE"}, "View Position"),
        ({"ViewCodeSequence": coded("399067008")}, "View Code says LATERAL"),
        ({"ViewCodeSequence": coded("R-10224", "seitl.", "SNM3")}, "View Code says LATERAL"),
        ({"SeriesDescription": "Mrs Doe knee_lat."}, "Description says LATERAL, but"),
        ({"SeriesDescription": "Genou de profil"}, "Description says LATERAL"),
        ({"SeriesDescription": "Rodilla oblicua"}, "Description says OBLIQUE"),
        ({"SeriesDescription": "Main droite de face"}, "Description says HAND"),
        ({"StudyDescription": "Pie izquierdo"}, "Description says FOOT"),
        ({"ViewCodeSequence": coded("1", "antero-posterior oblique", "99X")}, "View Code says OBLIQUE"),
        ({"SeriesDescription": "Knee skyline"}, "says AXIAL"),
        ({"PatientOrientation": ["A", "F"]}, "Patient Orientation says LATERAL"),
        ({"PresentationIntentType": "FOR PROCESSING"}, "raw detector data"),
        ({"SOPClassUID": uid.DigitalXRayImageStorageForProcessing}, "raw detector data"),
        ({"QualityControlImage": "YES"}, "quality-control"),
        ({"SeriesDescription": "Knee phantom"}, "quality-control"),
        (CAPTURE, "secondary capture"),
        (CAPTURE | {"Modality": "DX", "ConversionType": "WSD", "ImageType": ["ORIGINAL"]}, "secondary capture"),
        (CAPTURE | {"ConversionType": "DI", "ImageType": ["DERIVED", "SECONDARY"]}, "secondary capture"),
        ({"Manufacturer": "Demur"}, "Demur's own"),
        ({"PatientAge": "008Y"}, "a child, aged 8"),
        ({"PatientAge": "030M"}, "a child, aged 2"),
        ({"PatientBirthDate": "20060103", "StudyDate": "20240102"}, "a child, aged 17"),
    ],
)
def test_a_header_that_rules_a_knee_out_gives_its_cause(tags, cause):
    assert cause in objection("knee_kl", **tags)


@pytest.mark.parametrize(
    "tags",
    [
        {},
        *({"BodyPartExamined": part} for part in ("knee", "KNEE_L", "LT KNEE", "KNEES", "KNIE", "LOW_EXM", "UNKNOWN")),
        *({"ViewPosition": view} for view in ("ap", "AP STANDING", "A.P.", "PA_FLEXION", None)),
        *({"SeriesDescription": text} for text in ("Knee AP/LAT", "Bilateral PA Fixed Flexion", "Knees bi-lat")),
        *({"SeriesDescription": text} for text in ("Genou face + profil", "Face", "Rodilla frente y perfil de pie")),
        {"ViewPosition": "AP", "SeriesDescription": "Genou profil"},
        {"Modality": "DR"},
        {"BodyPartExamined": "LEG", "AnatomicRegionSequence": coded("30021000")},
        {"AnatomicRegionSequence": coded("72696002", "Genou"), "ViewCodeSequence": coded("399348003")},
        {"AnatomicRegionSequence": coded("T-D9200", "", "SRT"), "ViewCodeSequence": coded("1", "Standing", "99X")},
        {"BodyPartExamined": "KNEE", "StudyDescription": "Chest, pelvis"},
        {"ViewPosition": "AP", "ProtocolName": "Knee lat"},
        {"ImageType": ["DERIVED", "PRIMARY"], "PresentationIntentType": "FOR PRESENTATION"},
        CAPTURE | {"Modality": "OT", "ConversionType": "DF", "ImageType": ["DERIVED", "SECONDARY"]},
        {"PatientAge": "000Y"},
        {"PatientBirthDate": "20060102", "StudyDate": "20240102"},
        {"PatientBirthDate": "20240102", "StudyDate": "20240102"},
    ],
)
def test_usual_ways_to_describe_an_adults_frontal_knee_suit(tags):
    assert objection("knee_kl", **tags) == ""


def test_a_fundus_cameras_secondary_capture_suits_but_a_result_made_from_it_does_not():
    photograph = CAPTURE | {"Modality": "OP", "SamplesPerPixel": 3, "ConversionType": "WSD"}
    assert objection("fundus_screening", ImageType=["ORIGINAL", "PRIMARY"], **photograph) == ""
    assert "secondary capture" in objection("fundus_screening", ImageType=["DERIVED", "SECONDARY"], **photograph)
    admitting = {"dicom_images": {"SOPClassUID": [uid.SecondaryCaptureImageStorage]}}
    assert objection(admitting, **photograph) == ""


def test_the_bone_bundles_read_children_and_lateral_views():
    assert objection("bone_findings", PatientAge="008Y", ViewPosition="LL", SeriesDescription="Radial head") == ""


def test_a_stored_knee_bundle_is_for_adults_unless_its_metadata_says_otherwise():
    metadata = Bundle(STORED / "knee_1").metadata
    assert "a child" in objection(metadata, PatientAge="008Y")
    assert objection(metadata | {"minimum_age": 0}, PatientAge="008Y") == ""


def test_a_bundle_may_name_any_keyword_and_any_word():
    rules = {"StationName": ["Room 1"], "ImageType": ["ORIGINAL\\PRIMARY"], "BodyPartExamined": ["POLVI"]}
    metadata = {"dicom_images": rules}
    assert objection(metadata, StationName="room 1", ImageType=["ORIGINAL", "PRIMARY"], BodyPartExamined="POLVI") == ""
    assert objection(metadata, StationName="Room 2") == "its Station Name is ROOM 2, but this bundle reads ROOM 1"


@pytest.mark.parametrize("metadata", [{"dicom_images": {"Modalty": ["CR"]}}, {"minimum_age": "adult"}])
def test_faulty_metadata_is_named(metadata):
    with pytest.raises(DemurError, match=f"metadata.json: {next(iter(metadata))}"):
        objection(metadata)


def test_the_header_survives_json_and_holds_no_name_or_birth_date(tmp_path):
    person = {"PatientName": "Doe^Jane", "PatientBirthDate": "19510203", "PatientSex": "F", "PatientAddress": "Elm St"}
    machine = {"Manufacturer": "Acme", "ManufacturerModelName": "X1", "StudyDate": "20240102"}
    header = read_image(save_dicom(tmp_path / "a.dcm", PIXELS, OperatorsName="Roe", **person, **machine)).header
    assert (header.device, header.date, header.age, header.sex) == ("Acme X1", "2024-01-02", 72, "F")
    stored = json.dumps(asdict(header))
    assert Header(**json.loads(stored)) == header
    assert not any(secret in stored for secret in ("Doe", "Roe", "19510203", "Elm"))


@pytest.mark.parametrize(
    ("tags", "side"),
    [
        *(({"SeriesDescription": text}, "L") for text in ("Knee LT lat", "GENOU G", "Rodilla izq.", "Knie links")),
        *(({"SeriesDescription": text}, "R") for text in ("R knee AP", "Genou droit", "Rodilla derecha", "KNEE_R")),
        *(({"SeriesDescription": text}, "") for text in ("Knees R+L", "Both knees, left lat", "Os calcis", "L-spine")),
        ({"StudyDescription": "Knee r/o OA"}, ""),
        ({"StudyDescription": "Left knee R/O fracture"}, "L"),
        ({"SeriesDescription": "Colour OS", "Modality": "OP"}, "L"),
        ({"SeriesDescription": "AP", "StudyDescription": "XR knee right"}, "R"),
        ({"SeriesDescription": "Bilateral AP", "StudyDescription": "XR knee right"}, ""),
        ({"SeriesDescription": "Left knee", "ImageLaterality": "R"}, "R"),
        ({"SeriesDescription": "Left knee", "ImageLaterality": "B"}, ""),
    ],
)
def test_a_side_is_read_from_the_description_where_no_code_gives_one(tags, side):
    assert header_of(dicom(PIXELS, **tags)).side == side


def test_a_side_is_read_from_the_regions_modifier():
    region = coded("72696002")
    region[0].AnatomicRegionModifierSequence = coded("7771000")
    assert header_of(dicom(PIXELS, AnatomicRegionSequence=region, SeriesDescription="right")).side == "L"


def test_a_clavicle_lies_in_the_shoulder_and_an_extremity_says_nothing():
    header = header_of(dicom(PIXELS, BodyPartExamined="EXTREMITY", SeriesDescription="Clavicule"))
    assert parts_named(header) == {"clavicle", "shoulder"}
