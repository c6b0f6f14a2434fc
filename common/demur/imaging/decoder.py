"""Decode compressed DICOM in a process of its own, since GDCM ends the whole process on some damaged files."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydicom import dcmread


class Decoder:
    """Starts its worker on first use, and again after a file has killed it."""

    def __init__(self) -> None:
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def __call__(self, path: Path) -> np.ndarray:
        """The file's `pixel_array`; a RuntimeError if that fails in any way."""
        with self._lock:
            if self._worker is None:
                command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
                self._worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            assert self._worker.stdin and self._worker.stdout
            try:
                pickle.dump(path.resolve(), self._worker.stdin)
                self._worker.stdin.flush()
                result = pickle.load(self._worker.stdout)
            except BaseException as error:
                self._stop()  # also on an interrupt, or the next file would get this one's pixels
                if not isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise
                result = "the decoder crashed"
        if isinstance(result, str):
            raise RuntimeError(result)
        return result

    def _stop(self) -> None:
        if self._worker is not None:
            self._worker.kill()
            with suppress(OSError):
                self._worker.communicate()
            self._worker = None


decode_apart = Decoder()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the answers
    while True:
        path = pickle.load(sys.stdin.buffer)  # which raises, and so ends the worker, when its parent has gone
        try:
            result: np.ndarray | str = dcmread(path, force=True).pixel_array
        except Exception as error:
            result = str(error)
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    _serve()
