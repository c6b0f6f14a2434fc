"""Before a run's components are built: gather what `demur.config` needs from the disk and the machine, and apply it."""

from pathlib import Path

from monai.utils import set_determinism

from demur.bundle.folder import Bundle, targets_of
from demur.config import Config, Parent, resolve, resolve_resumed, upgraded, with_max_epochs, with_overrides
from demur.config.shim import RunningConfig, only_loading, running_config
from demur.data.data_sets import DataSets
from demur.networks.weights import choose_device
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.system.locks import lock_folder
from demur.system.processes import first_only
from demur.workflows.compatibility import require_compatible_parts
from demur.workflows.configs import begin
from demur.workflows.outputs import RUNS, output_folder, protect_user_files
from demur.workflows.run_folder import RunFolder


def prepare_training() -> None:
    """The `initialize` step of train.json."""
    running = running_config()
    with running.settling():
        _settle(running)


def _settle(running: RunningConfig) -> None:
    bundle = begin(running)
    file, running.config = upgraded(read_json(bundle.config("train"))), with_max_epochs(upgraded(running.config))
    if only_loading():
        _describe_trained_network(running, bundle, file)
        return
    overrides = running.overrides(file)
    asked = with_overrides(file, overrides)
    overrides = {key: asked[key] for key in overrides}

    config = _resumed_run(asked, overrides, bundle) if asked["resume"] else _new_run(file, overrides, bundle)
    running.config = config | {"dataset_dir": _absolute(config["dataset_dir"])}
    if config["dataset_dir"] and not asked["resume"] and len(config["targets"]) > 1:
        _keep_learnable_targets(running)
    if not asked["resume"]:
        require_compatible_parts(running.config)
    set_determinism(config["seed"])


def _describe_trained_network(running: RunningConfig, bundle: Bundle, file: Config) -> None:
    """The bundle's weights fit the network of inference.json, and not that of whichever preset "auto" would take."""
    inference = read_json(bundle.config("inference")) | {"bundle_root": str(bundle.root)}
    if inference.get("network_def") is None:
        raise DemurError(f"{bundle.root} has no trained network; train it first")
    changed = {k: v for k, v in running.config["network_def"].items() if v != file["network_def"].get(k)}
    running.config = running.config | inference | {"network_def": inference["network_def"] | changed}
    running.build("network_def").eval()


@first_only
def _new_run(file: Config, overrides: Config, bundle: Bundle) -> Config:
    asked = with_overrides(file, overrides)
    output = output_folder(asked["output_dir"], bundle.name, ())
    lock_folder(output)
    if RunFolder(output).is_used:
        raise DemurError(f"{output} already holds a run; add --resume to go on with it, or choose another folder")
    protect_user_files(output, ("splits.csv", "splits.boxes.csv"), _paths(asked["dataset_dir"]))
    parent = _parent(asked["finetune_from"]) if asked["finetune_from"] else None
    gpu = asked["preset"] == "auto" and choose_device(asked["device"]).type == "cuda"
    resolved = resolve(file, None, overrides, parent, gpu=gpu)
    say(f"Preset {resolved.config['preset']}{resolved.reason}; the run goes to {output}")
    for note in resolved.notes:
        say(note)
    return resolved.config | {"output_dir": str(output)}


@first_only
def _resumed_run(asked: Config, overrides: Config, bundle: Bundle) -> Config:
    if asked["output_dir"]:
        folder = RunFolder(Path(asked["output_dir"]))
    elif RunFolder(bundle.root).work.is_dir():
        folder = RunFolder(bundle.root)
    else:
        folder = RunFolder(max(RUNS.glob(f"{bundle.name}-*"), default=RUNS / bundle.name))
    if not (folder.work.is_dir() and folder.config("train").is_file()):
        raise DemurError(f"{folder.root} holds no run to resume; give the run's folder as output_dir (--out)")
    lock_folder(folder.root)
    if folder.weights.is_file() and not folder.checkpoint.is_file():
        raise DemurError(f"{folder.checkpoint} is gone, so this run cannot go on; fine-tune from it instead")

    return resolve_resumed(read_json(folder.config("train")), overrides, str(folder.root)) | {
        "bundle_root": str(folder.root.resolve()),  # the run's own copy of any other network that it needs
        "output_dir": str(folder.root),
        "resume": folder.checkpoint.is_file(),
    }


def _parent(name: str) -> Parent:
    bundle = Bundle.find(name).trainable()
    if "ensemble" in bundle.metadata:
        raise DemurError(f"{name} is an ensemble; fine-tune one of its runs, or let it teach this one (distil_from)")
    return Parent(bundle.metadata.get("training", {}).get("preset"), read_json(bundle.config("inference")))


def _paths(data: str | list[str] | None) -> list[str]:
    return [data] if isinstance(data, str) else data or []


def _absolute(data: str | list[str] | None) -> str | list[str] | None:
    if not data:
        return None
    for path in _paths(data):
        if not Path(path).exists():
            raise DemurError(f"{path} does not exist; check the path to the data")
    return str(Path(data).resolve()) if isinstance(data, str) else [str(Path(path).resolve()) for path in data]


def _keep_learnable_targets(running: RunningConfig) -> None:
    """The run's bundle offers only the targets that its data has two classes of."""
    source, entries = running.config["dataset_dir"], running.config["targets"]
    targets = targets_of(entries)
    data = DataSets.load(source, targets)
    learnable = [target for target in targets if data.has_two_classes(target)]
    if not learnable:
        raise DemurError(f"{data} has only one class of each target, so there is nothing to learn; add the other")
    if left := [target.name for target in targets if target not in learnable]:
        say(f"The data has no examples to learn {' or '.join(left)} from, so this bundle will not offer that")
    kept = [entry for entry, target in zip(entries, targets, strict=True) if target in learnable]
    # A target may leave a study's `clear` to another that reads the same grades. If that one goes, it counts again.
    orphaned = {entry.get("grade_column") for entry in entries if entry not in kept} - {None}
    kept = [entry | {"in_clear": True} if entry.get("grade_column") in orphaned else entry for entry in kept]
    running.config = running.config | {"targets": kept}
    running.replace("data::source", source, data.only(learnable))  # so that the tables are read once
