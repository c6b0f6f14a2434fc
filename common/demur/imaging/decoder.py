"""Decode compressed DICOM in processes of their own, since GDCM crashes or hangs on some damaged files."""

import atexit
import faulthandler
import io
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_MOST_WORKERS = 4
# Runs a file with neither its own folder nor the working one on the import path, where they could hide a library.
_RUN_FILE = (
    "import sys; sys.path = [folder for folder in sys.path if folder]; "
    "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
)


class Decoder:
    """Starts a worker whenever all the others are busy, so that a file that hangs holds up only its own thread."""

    def __init__(self, command: tuple[str, ...] = (sys.executable, "-c", _RUN_FILE, __file__)) -> None:
        self.command = command
        self._start_afresh()
        atexit.register(self._stop_idle)
        if hasattr(os, "register_at_fork"):  # a child that shared its parent's workers would get the parent's answers
            os.register_at_fork(after_in_child=self._start_afresh)

    def __call__(self, file: Path | bytes, seconds: float) -> np.ndarray:
        """The file's stored values; a TimeoutError after `seconds`, and a RuntimeError if it fails in any other way."""
        with self._places:
            worker = self._take_worker()
            try:
                result = _ask(worker, file, seconds)
            except BaseException:
                _stop(worker)  # also on an interrupt, or the next file would get this one's pixels
                raise
            self._idle.append(worker)
        if isinstance(result, str):
            raise RuntimeError(result)
        return result

    def _take_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        return subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def _start_afresh(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._places = threading.Semaphore(_MOST_WORKERS)

    def _stop_idle(self) -> None:
        while self._idle:
            _stop(self._idle.pop())


decode_apart = Decoder()


def _ask(worker: subprocess.Popen[bytes], file: Path | bytes, seconds: float) -> np.ndarray | str:
    assert worker.stdin and worker.stdout
    late = threading.Event()

    def give_up() -> None:
        late.set()
        worker.kill()

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        pickle.dump((file if isinstance(file, bytes) else file.resolve(), seconds), worker.stdin)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        raise (TimeoutError() if late.is_set() else RuntimeError("the decoder crashed")) from error
    finally:
        timer.cancel()


def _stop(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    with suppress(OSError):
        worker.communicate()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    sys.modules["dl"] = sys.modules["DLFCN"] = None  # type: ignore[assignment]  # see demur.system.extras
    while True:
        file, seconds = pickle.load(sys.stdin.buffer)  # which raises, and so ends the worker, when its parent has gone
        faulthandler.dump_traceback_later(2 * seconds, exit=True)  # for a parent that goes while a file hangs
        try:
            result: np.ndarray | str = _stored_values(file)
        except Exception as error:
            result = str(error)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


def _stored_values(file: Path | bytes) -> np.ndarray:
    from pydicom import dcmread, encaps, uid

    dataset = dcmread(io.BytesIO(file) if isinstance(file, bytes) else file, force=True)
    syntax = dataset.file_meta.TransferSyntaxUID
    # Of a JPEG that lacks its end, a decoder fills the rest with grey.
    if syntax in uid.JPEGTransferSyntaxes and b"\xff\xd9" not in b"".join(encaps.generate_fragments(dataset.PixelData)):
        raise ValueError("the JPEG is cut short")
    if syntax != uid.JPEGExtended12Bit or dataset.BitsAllocated == 8:
        return dataset.pixel_array

    dataset.PixelData = _from_12_bit_jpeg(next(encaps.generate_frames(dataset.PixelData, number_of_frames=1)), dataset)
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset.pixel_array


def _from_12_bit_jpeg(jpeg: bytes, dataset: Any) -> bytes:
    """GDCM decodes these, but pydicom's plugin for it declines them, and its own reader takes only a file's name."""
    import gdcm

    fragment, fragments = gdcm.Fragment(), gdcm.SequenceOfFragments.New()
    fragment.SetByteStringValue(jpeg)
    fragments.AddFragment(fragment)
    pixel_data = gdcm.DataElement(gdcm.Tag(0x7FE0, 0x0010))
    pixel_data.SetValue(fragments.__ref__())

    image = gdcm.Image()
    image.SetNumberOfDimensions(2)
    image.SetDimensions((dataset.Columns, dataset.Rows, 1))
    image.SetDataElement(pixel_data)
    image.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.JPEGExtendedProcess2_4))
    photometric = gdcm.PhotometricInterpretation.GetPIType(dataset.PhotometricInterpretation)
    image.SetPhotometricInterpretation(gdcm.PhotometricInterpretation(photometric))
    bits = dataset.BitsAllocated, dataset.BitsStored, dataset.BitsStored - 1
    image.SetPixelFormat(gdcm.PixelFormat(dataset.SamplesPerPixel, *bits, dataset.PixelRepresentation))
    if (decoded := image.GetBuffer()) is None:
        raise ValueError("GDCM could not decode it")
    return decoded.encode("utf-8", "surrogateescape")


if __name__ == "__main__":
    _serve()
