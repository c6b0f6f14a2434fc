"""The first step of train.json: gather what decides the run's settings from the disk and the machine, and apply it."""

from pathlib import Path

from monai.utils import set_determinism

from demur.bundle.folder import Bundle, RunFolder
from demur.config.entries import Config
from demur.config.running import RunningConfig, only_loading, running_config
from demur.config.settings import Parent, Settings, listed, resolve, resolve_resumed, with_overrides
from demur.data.data_sets import DataSets
from demur.engines.compatibility import require_compatible_parts
from demur.networks.weights import choose_device
from demur.results.folder import OutputFolder
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.processes import first_only
from demur.targets import targets_of
from demur.workflows.configs import begin


def prepare_training() -> None:
    """The `initialize` step of train.json. It writes nothing, so a bad setting leaves no folder behind."""
    running = running_config()
    with running.settling():
        _settle(running)


def current_settings() -> Settings:
    """The `settings` entry of train.json: the typed settings of the run, once they are settled."""
    running = running_config()
    return Settings(**{key: running.build(key) for key in Settings.model_fields})


def _settle(running: RunningConfig) -> None:
    bundle = begin(running, "train")
    file, running.config = bundle.read_config("train"), _with_max_epochs(running.config)
    if only_loading():
        _describe_trained_network(running, bundle, file)
        return
    overrides = running.overrides(file)
    asked = with_overrides(file, overrides, Settings)
    config = _resumed_run(asked, overrides, bundle) if asked["resume"] else _new_run(asked, overrides, bundle)
    running.config = config | {"dataset_dir": _absolute(config["dataset_dir"])}
    if not asked["resume"]:
        if config["dataset_dir"] and len(config["targets"]) > 1:
            _keep_learnable_targets(running)
        require_compatible_parts(running.config)
    set_determinism(config["seed"])


def _with_max_epochs(config: Config) -> Config:
    """MONAI's programs set the trainer's `max_epochs`. It becomes `epochs`, which the schedule follows too."""
    trainer = config.get("train", {}).get("trainer")
    if not isinstance(trainer, dict) or not isinstance(trainer.get("max_epochs"), int):
        return config
    train = config["train"] | {"trainer": trainer | {"max_epochs": "@trainer::max_epochs"}}
    return {**config, "epochs": trainer["max_epochs"], "train": train}


def _describe_trained_network(running: RunningConfig, bundle: Bundle, file: Config) -> None:
    """The bundle's weights fit the network of inference.json, and not that of whichever preset "auto" would take."""
    inference: Config = bundle.read_config("inference") | {"bundle_root": str(bundle.root)}
    if inference.get("network_def") is None:
        raise DemurError(f"{bundle.root} has no trained network; train it first")
    changed = {k: v for k, v in running.config["network_def"].items() if v != file["network_def"].get(k)}
    running.config = running.config | inference | {"network_def": {**inference["network_def"], **changed}}
    running.build("network_def").eval()


@first_only
def _new_run(asked: Config, overrides: Config, bundle: Bundle) -> Config:
    with OutputFolder(asked["output_dir"], bundle.name, inputs=listed(asked["dataset_dir"])) as output:
        require_no_run(output, bundle)
    parent = _parent(asked["finetune_from"]) if asked["finetune_from"] else None
    gpu = asked["preset"] == "auto" and choose_device(asked["device"]).type == "cuda"
    resolved = resolve(bundle.read_config("train"), overrides, parent, gpu=gpu)
    say(f"Preset {resolved.config['preset']}{resolved.reason}; the run goes to {output.path}")
    for note in resolved.notes:
        say(note)
    return resolved.config | {"output_dir": str(output.path)}


@first_only
def require_no_run(output: OutputFolder, source: Bundle) -> None:
    """Stop if a new run would replace a bundle or another run, or take a file of the user's for its own."""
    run = RunFolder(output.path)
    if run.is_used or output.path.resolve() == source.root:
        raise DemurError(f"{output.path} already holds a run; add --resume to go on with it, or choose another folder")
    strays = [] if run.is_abandoned else [path.relative_to(run.root).as_posix() for path in run.contents()]
    output.expect(("splits.csv", "splits.boxes.csv", *strays))


@first_only
def _resumed_run(asked: Config, overrides: Config, bundle: Bundle) -> Config:
    if asked["output_dir"]:
        folder = RunFolder(Path(asked["output_dir"]))
    elif RunFolder(bundle.root).work.is_dir():
        folder = RunFolder(bundle.root)
    else:
        folder = RunFolder(max(Path("runs").glob(f"{bundle.name}-*"), default=Path("runs", bundle.name)))
    if not (folder.work.is_dir() and folder.config("train").is_file()):
        raise DemurError(f"{folder.root} holds no run to resume; give the run's folder as output_dir (--out)")
    if folder.weights.is_file() and not folder.checkpoint.is_file():
        raise DemurError(f"{folder.checkpoint} is gone, so this run cannot go on; fine-tune from it instead")

    return resolve_resumed(folder.read_config("train"), overrides, str(folder.root)) | {
        "bundle_root": str(folder.root.resolve()),  # the run's own copy of any other network that it needs
        "output_dir": str(folder.root),
        "resume": folder.checkpoint.is_file(),
    }


def _parent(name: str) -> Parent:
    bundle = Bundle.find(name).trainable()
    if "ensemble" in bundle.metadata:
        raise DemurError(f"{name} is an ensemble; fine-tune one of its runs, or let it teach this one (distil_from)")
    return Parent(bundle.metadata.get("training", {}).get("preset"), bundle.read_config("inference"))


def _absolute(data: str | list[str] | None) -> str | list[str] | None:
    if not data:
        return None
    for path in listed(data):
        if not Path(path).exists():
            raise DemurError(f"{path} does not exist; check the path to the data")
    return str(Path(data).resolve()) if isinstance(data, str) else [str(Path(path).resolve()) for path in data]


def _keep_learnable_targets(running: RunningConfig) -> None:
    """The run's bundle offers only the targets that its data has two classes of.

    A fine-tuned bundle keeps its grade if the data labels what follows from it, since its heads are the grade's.
    """
    source, entries = running.config["dataset_dir"], running.config["targets"]
    targets = targets_of(entries)
    data = DataSets.load(source, targets)
    learnable = [target for target in targets if data.has_two_classes(target)]
    if not learnable:
        raise DemurError(f"{data} has only one class of each target, so there is nothing to learn; add the other")
    if parent := running.config["finetune_from"]:
        grades = {target.grade_column for target in learnable} & {each.name for each in Bundle.find(parent).targets}
        learnable = [target for target in targets if target in learnable or target.name in grades]
    if left := [target.name for target in targets if target not in learnable]:
        say(f"The data has no examples to learn {' or '.join(left)} from, so this bundle will not offer that")
    kept = [entry for entry, target in zip(entries, targets, strict=True) if target in learnable]
    # A target may leave a study's `clear` to another that reads the same grades. If that one goes, it counts again.
    orphaned = {entry.get("grade_column") for entry in entries if entry not in kept} - {None}
    kept = [entry | {"in_clear": True} if entry.get("grade_column") in orphaned else entry for entry in kept]
    running.config = running.config | {"targets": kept}
    running.replace("data::source", source, data.only(learnable))  # so that the tables are read once
