import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pydicom
import pytest

from demur.imaging import UnreadableImage, dicom, read_image
from demur.imaging.decoder import Decoder

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
COMPRESSED, PLAIN = SAMPLES / "MR_small_jpeg_ls_lossless.dcm", SAMPLES / "MR_small.dcm"


@pytest.mark.parametrize(
    ("worker", "cause"),
    [
        ("import os; os.read(0, 1); os._exit(1)", "could not be decoded"),
        ("import os; os.read(os.pipe()[0], 1)", "within"),
    ],
    ids=["crashes", "hangs"],
)
def test_a_decoder_that_fails_costs_one_file_and_not_the_batch(monkeypatch, worker, cause):
    decoder = Decoder()
    monkeypatch.setattr(dicom, "decode_apart", decoder)
    with monkeypatch.context() as broken, pytest.raises(UnreadableImage, match=cause):
        broken.setattr(decoder, "command", (sys.executable, "-c", worker))
        broken.setattr(dicom, "_LEAST_SECONDS", 0.2 if cause == "within" else 60)
        read_image(COMPRESSED)
    np.testing.assert_array_equal(read_image(COMPRESSED).pixels, read_image(PLAIN).pixels)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_file_that_hangs_holds_up_no_other_thread(tmp_path):
    os.mkfifo(endless := tmp_path / "endless")
    decoder = Decoder()
    with ThreadPoolExecutor() as threads:
        hung = threads.submit(decoder, endless, 600)
        with endless.open("wb"):  # which returns once the worker has opened it too
            np.testing.assert_array_equal(decoder(COMPRESSED, 600), pydicom.dcmread(PLAIN).pixel_array)
        assert isinstance(hung.exception(), RuntimeError)


def test_a_folder_called_dl_trips_neither_process_and_stays_importable(tmp_path):
    (tmp_path / "dl").mkdir()
    (tmp_path / "dl" / "mine.py").touch()
    program = "import sys; from demur.imaging import read_image; read_image(sys.argv[1]); import dl.mine"
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", program, COMPRESSED], env=os.environ | {"PYTHONPATH": paths}, check=True)
