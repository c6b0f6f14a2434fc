"""The measurements of prediction that benchmark_speed.py starts in a process of their own."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import demur
from demur.bundle.folder import Bundle
from demur.bundle.manifest import Graph
from demur.imaging import read_image
from demur.inference import Predictor, Reader, load_predictor
from demur.inference.runtimes import OnnxRuntime


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare_prediction(images: str) -> None:
    """The grader's graph on frames that are already in memory."""
    predictor = demur.load("knee_kl", "cpu").predictor
    frames = np.random.default_rng(0).random((int(images), *predictor.frame), np.float32)
    print(seconds(partial(predictor.runtime, frames)))


def film(path: str, rounds: str) -> None:
    """The seconds from a file to its results, and of those from the file to the picture that a viewer shows."""
    reader = demur.load("knee_kl", "cpu")
    assert reader.read(path).prediction.notna().all(), "no knee was graded, so the time would mean nothing"
    steps = (partial(reader.read, path), partial(read_image, Path(path)))
    times = [[seconds(step) for step in steps] for _ in range(int(rounds))]
    print(json.dumps(np.transpose(times).tolist()))


def agreement(bundle: str, folder: str) -> None:
    theirs = Reader(load_predictor(Bundle.find(bundle), "cpu", on_torch=True), bundle).read(folder)
    reader = demur.load(bundle, "cpu")
    rows = [["float32", *compared(reader.read(folder), theirs)]]
    if bundle == "knee_kl":
        quantised = in_int8(reader.predictor, sorted(Path(folder).iterdir())[:32])
        frames = np.random.default_rng(0).random((64, *reader.predictor.frame), np.float32)
        gain = seconds(partial(reader.predictor.runtime, frames)) / seconds(partial(quantised, frames))
        reader.predictor.runtime = quantised
        rows.append([f"int8, whose graph ran {gain:.1f} times as fast", *compared(reader.read(folder), theirs)])
    print(json.dumps(rows))


def compared(ours: pd.DataFrame, theirs: pd.DataFrame) -> tuple[int, int, float]:
    """How many rows have the same decision, of how many, and the largest difference in a probability."""
    decision = ["prediction", "set", "status"]
    same = (ours[decision].astype("string").fillna("") == theirs[decision].astype("string").fillna("")).all(axis=1)
    gap = (ours.filter(regex=r"^p\d") - theirs.filter(regex=r"^p\d")).abs().max(axis=None)
    return int(same.sum()), len(same), float(gap)


def in_int8(predictor: Predictor, files: Iterable[Path]) -> OnnxRuntime:
    """The graph with its convolutions quantised, for the ranges that these images give. Demur does not ship it."""
    import onnxruntime
    from onnxruntime import quantization

    class Frames(quantization.CalibrationDataReader):
        pictures = map(read_image, files)

        def get_next(self) -> dict[str, np.ndarray] | None:
            picture = next(self.pictures, None)
            return picture and {"image": predictor.framing(picture, predictor.locator(picture)[0].box)[None]}

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "folded.onnx"
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "folded.data")
    onnxruntime.InferenceSession(str(Bundle.find("knee_kl").models / "model.onnx"), options)
    quantization.quantize_static(
        "folded.onnx",
        "int8.onnx",
        Frames(),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        reduce_range=True,  # without VNNI, the sums of eight-bit weights can saturate
        activation_type=quantization.QuantType.QUInt8,
    )
    return OnnxRuntime(Path(), Graph(file="int8.onnx", made_from=predictor.weights_sha256))


if __name__ == "__main__":
    {"bare_prediction": bare_prediction, "film": film, "agreement": agreement}[sys.argv[1]](*sys.argv[2:])
