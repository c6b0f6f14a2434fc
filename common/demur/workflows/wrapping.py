"""`demur wrap`: a bundle around a model that was trained elsewhere."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from scipy import special

from demur import __version__
from demur.anatomy.regions import Framing
from demur.bundle.folder import SHIPPED, Bundle
from demur.bundle.manifest import MODEL, Graph, Manifest, Network
from demur.bundle.writing import network_data_format
from demur.config.entries import Config, inlined, needed_by
from demur.data.formats.spreadsheet import tidy_name
from demur.imaging import Picture
from demur.imaging.geometry import Box, resize
from demur.inference.loading import Loader, load_predictor
from demur.results.folder import OutputFolder
from demur.system.console import NOTICE, count
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_bytes, write_json, write_text
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, ClearRule, save_calibration
from demur.uncertainty.predictions import LogitScaling
from demur.uncertainty.target_fitting import referring_all
from demur.wrapping.graph import Input, Wrapped, wrapped_graph

if TYPE_CHECKING:
    from demur.wrapping.models import TorchModel

_TEMPLATE = Bundle(SHIPPED / "knee_kl")  # of the configs that are the same in every bundle
_PER_CALL = ("bundle_root", "dataset_dir", "output_dir", "device", "batch_size", "explain", "overwrite")
_STEPS = ("reader", "initialize", "run")
_TOLERANCE = 1e-3  # of the largest logit


@dataclass(frozen=True)
class Hints:
    """What the user says of a model. Each replaces what the model states itself.

    Args:
        size: rows and columns of its input.
        mean, std: of pixels that run from 0 to 1; one number, or one for each channel.
        output, indices: as `wrapped_graph` takes them.
        ill_from, names: as in `Target`.
        like: the bundle whose locator, quality gate and rules for headers it borrows.
    """

    weights: Path | None = None
    size: tuple[int, int] | None = None
    channels: int | None = None
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    output: str | None = None
    indices: Sequence[int] = ()
    ill_from: int | None = None
    names: Sequence[str] = ()
    like: Bundle | None = None


def wrap(model: str, targets: Sequence[str], out: str | os.PathLike[str], hints: Hints) -> list[str]:
    """Write the bundle, which refers everything until it is calibrated. Return what was found, a line for each fact."""
    with OutputFolder.empty(out, "wrap", "the new bundle") as folder, folder.whole() as partial:
        try:
            return _write(model, targets, hints, Bundle(partial), folder.path.resolve().name)
        except DemurError as error:
            raise DemurError(f"{model}: {error}") from error


def _write(model: str, names: Sequence[str], hints: Hints, bundle: Bundle, name: str) -> list[str]:
    opened = _open(model, hints)
    stated: dict[str, Any]
    if isinstance(opened, onnx.ModelProto):
        given = Input.of(opened)
        source, stated, network = "an ONNX file", {"size": given.size, "channels": given.channels}, None
    else:
        source, stated, network = opened.source, dict(opened.stated), opened
    stated |= {key: value for key in ("size", "channels", "mean", "std") if (value := getattr(hints, key))}
    framing, frame = _framing(stated, network, bundle)
    mean, std = (list(stated.get(key) or []) for key in ("mean", "std"))
    if not all(len(values) in (0, 1, len(frame)) for values in (mean, std)) or not all(each > 0 for each in std):
        raise DemurError(f"--mean and --std take one number or {len(frame)}, one for each channel; --std above 0")

    graph = opened if isinstance(opened, onnx.ModelProto) else opened.graph(frame)
    wrapped = wrapped_graph(graph, frame, mean, std, hints.output, hints.indices, len(names))
    classes = wrapped.model.graph.output[0].type.tensor_type.shape.dim[2].dim_value
    targets = [_target(each, classes, hints) for each in names]
    if len({target.name for target in targets}) < len(targets):
        raise DemurError("two targets have one name; give each its own")
    lines = [f"Model: {source}", *_findings(framing, frame, mean, std, wrapped, targets, hints.like)]

    write_bytes(bundle.models / "model.onnx", wrapped.model.SerializeToString())
    _write_configs(bundle, targets, framing, hints.like)
    write_json(bundle.config("metadata"), _metadata(name, source, targets, hints.like))
    predictor = load_predictor(bundle, "cpu")
    if network is not None:
        _check_against(network, wrapped, predictor.runtime, frame[:, ::-1].copy(), mean, std, hints.indices)
    data_format = network_data_format(bundle, frame.shape, predictor.runtime)
    write_json(bundle.config("metadata"), bundle.metadata | {"network_data_format": data_format})

    fitted = [referring_all(target, LogitScaling.unchanged(classes)) for target in targets]
    clear = ClearRule([target.name for target in targets], by_answers=True)
    origin = {"weights": predictor.weights_sha256, "settings": predictor.settings, "seen": {"trained": []}}
    save_calibration(Calibration(Promises(), fitted, clear, **origin), bundle.calibration)  # type: ignore[arg-type]
    facts = "\n".join(f"- {line}" for line in lines)
    write_text(bundle.card, f"# {name}\n\n{bundle.metadata['description']}\n\n**{NOTICE}**\n\n{facts}\n")
    terms = "The model's own licence and the terms of its data apply. Write them here before you share this bundle.\n"
    write_text(bundle.data_license, terms)
    if (licence := Path(model, "LICENSE")).is_file():
        write_bytes(bundle.root / "LICENSE", licence.read_bytes())
    return lines


def _open(model: str, hints: Hints) -> "onnx.ModelProto | TorchModel":
    path = Path(model)
    if path.is_file() and hints.weights:
        raise DemurError("a file holds its own weights; leave --weights out")
    if path.is_file() and not zipfile.is_zipfile(path):
        try:
            graph = onnx.load(path, "protobuf")
        except Exception as error:  # of Protocol Buffers, or of a file of weights beside it
            raise DemurError(f"{_WEIGHTS_ALONE} ({error})") from error
        if not graph.graph.node:
            raise DemurError(_WEIGHTS_ALONE)
        return graph
    if not path.exists() and not re.fullmatch(r"timm:.+|.{2,}:\w+", model):
        raise DemurError("there is no such file or folder; give one, or timm:NAME, or module:factory")
    if (path / "models" / "calibration.json").is_file():
        raise DemurError("it is a Demur bundle already; use it as it is")
    from demur.wrapping import models

    if path.is_dir():
        return models.from_monai_bundle(path, hints.weights, own_preprocessing=hints.size is not None)
    if not path.is_file():
        name = model.removeprefix("timm:")
        return (
            models.from_factory(model, hints.weights)
            if name == model
            else models.from_timm(name, hints.weights, hints.size)
        )
    with zipfile.ZipFile(path) as archive:
        members = {Path(member).name for member in archive.namelist()}
    if "constants.pkl" in members:
        return models.from_torchscript(path)
    if members & {"archive_format", "serialized_exported_program.json"}:
        return models.from_exported_program(path)
    raise DemurError(_WEIGHTS_ALONE)


_WEIGHTS_ALONE = (
    "it is not ONNX, TorchScript or an exported program. If it holds weights alone, name their network as timm:NAME "
    "or module:factory, and give the file as --weights"
)


def _framing(stated: Mapping[str, Any], network: "TorchModel | None", bundle: Bundle) -> tuple[Config, np.ndarray]:
    """The framing's entry in the config, and a frame that it makes. Channels that are not stated are tried."""
    if "transforms" in stated:
        entry = {"_target_": "demur.data.MonaiFraming", "transforms": stated["transforms"], "size": [16, 16]}
    elif stated.get("size"):
        entry = {"_target_": "demur.data.ResizedFraming", "size": list(stated["size"])}
    else:
        raise DemurError("it does not state the size of its input; give it, as in --size 224")
    entry |= {key: stated[key] for key in ("interpolation", "crop", "transposed") if key in stated}
    if network is None and not stated.get("channels"):
        raise DemurError("it does not state its channels; give --channels 1 for grey, or 3 for colour")

    patches = np.random.default_rng(0).random((3, 12, 12))
    pictures = [Picture(np.dstack([resize(patch, size) for patch in patches])) for size in ((300, 400), (350, 260))]
    faults = []
    for channels in [stated["channels"]] if stated.get("channels") else [3, 1]:
        framing: Framing = Loader(bundle, _TEMPLATE.manifest).build(entry | {"channels": channels})
        try:
            frame, other = (framing(picture, Box.whole(picture.pixels)) for picture in pictures)
            if network is not None:
                network(frame)
        except Exception as error:  # someone else's transforms and network can raise anything
            faults.append(" ".join(str(error).strip().rpartition("\n")[2].split())[:300])
            continue
        if frame.shape != other.shape:
            raise DemurError("its preprocessing leaves each image at its own size; give one, as in --size 224")
        return entry | {"channels": channels, "size": list(frame.shape[1:])}, frame
    raise DemurError(f"it does not run on such an image ({faults[0]}); check --size and --channels")


def _target(given: str, classes: int, hints: Hints) -> Target:
    """A target that the borrowed bundle has too is worded and graded as it is there."""
    if not (name := tidy_name(given)):
        raise DemurError(f'"{given}" cannot name a target; give the disease, as in --target pneumothorax')
    known = {(each.name, each.classes): each for each in (hints.like.targets if hints.like else [])}
    target = known.get((name, classes)) or Target(name, classes, condition=given.replace("_", " "))
    changes = {"ill_from": hints.ill_from or target.ill_from, "names": hints.names or target.names}
    return replace(target, boxes="", in_clear=True, **changes)  # type: ignore[arg-type]


def _write_configs(bundle: Bundle, targets: Sequence[Target], framing: Config, like: Bundle | None) -> None:
    """inference.json and evaluate.json, the files of a borrowed locator, and the manifest."""
    template = _TEMPLATE.read_config("inference")
    config: Config = {key: template[key] for key in _PER_CALL}
    config["locator"] = {"_target_": "demur.data.whole_picture", "_mode_": "callable"}
    if like is not None:
        theirs, judges = like.read_config("inference"), hasattr(Loader(like, like.manifest).framing(), "judge")
        needed = needed_by(theirs, "locator", *["framing"] * judges) - {*_PER_CALL, "framing"}
        config |= {key: entry for key, entry in theirs.items() if key in needed}
        framing = framing | ({"checks": theirs["framing"]} if judges else {})
    plain = asdict(Target(""))
    config["targets"] = [
        {"_target_": "demur.targets.Target"}
        | {key: value for key, value in asdict(each).items() if value != plain[key]}
        for each in targets
    ]
    config |= {"framing": framing, "network": None} | {key: template[key] for key in _STEPS}
    write_json(bundle.config("inference"), config)
    for name in ("evaluate.json", "logging.conf"):
        write_bytes(bundle.root / "configs" / name, (_TEMPLATE.root / "configs" / name).read_bytes())

    manifest = Manifest.describe(read_json(bundle.config("inference")))
    networks = {MODEL: Network(graph=Graph(file="model.onnx", made_from=sha256(bundle.models / "model.onnx")))}
    if like is not None:
        networks |= {name: like.manifest.networks[name] for name in manifest.networks if name != MODEL}
        files = set(re.findall(r"'models/([^']+)'", str([inlined(key, config) for key in ("@locator", "@framing")])))
        for name, network in networks.items():
            if name != MODEL and network.graph:  # which needs no torch
                files = files - {network.weights} | {network.graph.file}
                networks[name] = network.model_copy(update={"weights": None})
        for name in files:
            write_bytes(bundle.models / name, (like.models / name).read_bytes())
    hashes = {path.name: sha256(path) for path in sorted(bundle.models.iterdir())}
    manifest.model_copy(update={"networks": networks, "files": hashes}).write(bundle.manifest_file)


def _metadata(name: str, source: str, targets: Sequence[Target], like: Bundle | None) -> Config:
    template, diseases = _TEMPLATE.metadata, ", ".join(target.disease for target in targets)
    rules: Config = (
        {key: like.metadata[key] for key in ("dicom_images", "minimum_age") if key in like.metadata} if like else {}
    )
    image = template["network_data_format"]["inputs"]["image"] | {"modality": "n/a", "channel_def": {}}
    return {
        "schema": template["schema"],
        "name": re.sub(r"\W+", "_", name),
        "version": "0.1.0",
        "changelog": {"0.1.0": "Wrapped by Demur"},
        **{key: template[key] for key in ("monai_version", "pytorch_version", "numpy_version", "data_type")},
        "required_packages_version": {"demur": __version__, "onnxruntime": version("onnxruntime")},
        "task": f"{diseases[0].upper()}{diseases[1:]} ({name})",
        "description": f"A model for {diseases} that was trained elsewhere, and given as {source}.",
        "authors": "The model's own",
        "copyright": "That of the model's authors",
        "intended_use": NOTICE,
        "data_source": "not known to Demur",
        **rules,
        "exported": True,
        "wrapped": {"source": source, "like": like and like.name},
        "network_data_format": {"inputs": {"image": image}},
    }


def _check_against(
    network: "TorchModel",
    wrapped: Wrapped,
    runtime: Any,
    frame: np.ndarray,
    mean: list[float],
    std: list[float],
    indices: Sequence[int],
) -> None:
    """On another frame than the one that it was traced with."""
    shift, scale = (np.array(values, np.float32).reshape(-1, 1, 1) for values in (mean or [0], std or [1]))
    expected = network((frame - shift) / scale)[wrapped.output].ravel()[: wrapped.outputs]
    logits = runtime(frame[None])["logits"][0]
    found = logits[0] if logits.shape == (1, wrapped.outputs) and not indices else logits[:, 1]
    undone = {"sigmoid": special.expit, "softmax": special.softmax, "logsoftmax": special.log_softmax}
    found = undone.get(wrapped.activation, np.asarray)(found)
    if np.abs(found - expected[list(indices) or slice(None)]).max() > _TOLERANCE * np.abs(expected).max() + 1e-5:
        raise DemurError(
            "its graph gives other answers than torch does, as when a network is random or branches on its input; "
            "put it in evaluation mode, or export it to ONNX yourself"
        )


def _findings(
    framing: Config,
    frame: np.ndarray,
    mean: Sequence[float],
    std: Sequence[float],
    wrapped: Wrapped,
    targets: Sequence[Target],
    like: Bundle | None,
) -> list[str]:
    size = f"{frame.shape[1]} x {frame.shape[2]}, {'grey' if len(frame) == 1 else 'RGB'}"
    if "transforms" in framing:
        steps = ", ".join(each["_target_"].rpartition(".")[2] for each in framing["transforms"])
        how = f"by the bundle's own {steps}, from pixels of 0 to 255"
    else:
        crop = framing.get("crop")
        how = f"the middle {crop:.0%} of the shorter side" if crop else "the whole image, squeezed to fit"
        how += "; pixels from 0 to 1"
    for words, values in (("less", mean), ("divided by", std)):
        how += f", {words} {' '.join(f'{value:.4g}' for value in values)}" * bool(values)

    first = targets[0]
    if first.graded:
        meaning = f"grades of {first.name}, with disease from {first.ill_from}"
    elif not first.binary:
        meaning = f"unordered classes of {first.name}. If they are grades, give --ill-from"
    elif wrapped.outputs == 1:
        meaning = f"the logit of {first.disease}"
    elif wrapped.outputs == 2 and len(targets) == 1:
        meaning = f"without and with {first.disease}, in that order"
    else:
        meaning = f"with the logit of {', '.join(target.disease for target in targets)}"
    removed = f" (before its {wrapped.activation})" * bool(wrapped.activation)
    features = f"{wrapped.features:,}, for adapting and for telling unfamiliar images"
    if not wrapped.features:
        features = (
            "none found. So it cannot be adapted, and neither an unfamiliar image nor another site's will be noticed; "
            "thresholds, audits and alarms work"
        )
    images = (
        f"located and checked as by {like.name}"
        if like
        else "each is taken whole, with no check of its quality or body part; see --like"
    )
    return [
        f"Input: {size}: {how}",
        f"Output: {count(wrapped.outputs, 'number')}{removed}, {meaning}",
        f"Features: {features}",
        f"Images: {images}",
    ]
