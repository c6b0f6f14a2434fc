import numpy as np
import pydicom
import pytest

from demur.pacs.sources import file_under, read_header
from samples import dicom, save_dicom


@pytest.mark.parametrize(("character_set", "text"), [("ISO_IR 100", "Größe entfernt"), ("ISO_IR 144", "Удалено")])
def test_text_inside_a_copied_sequence_survives_the_change_to_utf_8(tmp_path, character_set, text):
    inner, item = pydicom.Dataset(), pydicom.Dataset()
    inner.CodeMeaning = item.CodeMeaning = text
    item.EquivalentCodeSequence = [inner]
    tags = {"SpecificCharacterSet": character_set, "DeidentificationMethodCodeSequence": [item], "PatientName": text}
    pixels = np.eye(4, dtype=np.uint8)
    source = save_dicom(tmp_path / "source", pixels, StudyInstanceUID="1.2", SeriesInstanceUID="1.3", **tags)
    result = dicom(pixels)
    file_under(read_header(source), result)
    result.save_as(tmp_path / "result", enforce_file_format=True)
    assert (tmp_path / "result").read_bytes().count(text.encode()) == 3
