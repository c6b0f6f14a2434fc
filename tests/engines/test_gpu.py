"""What a GPU run depends on, as far as a CPU can show it. scripts/check_gpu.py does the rest where there is a GPU."""

import importlib
import json
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from torch import nn
from torch.utils.data import DataLoader

from demur.engines import WarmCosine, place_network
from demur.engines.distributed import distribute
from demur.handlers import CheckpointHandler
from demur.networks import FrozenEncoder, choose_device, frozen, weights
from demur.networks.tracing import Traceable
from demur.system import processes
from demur.system.errors import DemurError
from samples import ROOT, knee, run_cli, save_png

CUDA = torch.device("cuda")


def new_trainer(epochs=1, amp=False):
    network, loader = nn.Linear(2, 1), DataLoader([(torch.ones(2), torch.ones(1))] * 4, batch_size=4)
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    return SupervisedTrainer("cpu", epochs, loader, network, optimiser, nn.MSELoss(), amp=amp, decollate=False)


@pytest.fixture
def machine(monkeypatch):
    """Call it with what the driver lists, what torch says of CUDA, and the CUDA release that torch was built for."""

    def pretend(card, available, built_for):
        monkeypatch.setattr(weights, "has_nvidia_card", lambda: card)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch, "ones", no_kernel)

    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")

    weights._best_device.cache_clear()
    yield pretend
    weights._best_device.cache_clear()


@pytest.mark.parametrize(
    ("available", "built_for", "cause"),
    [(False, None, "built without CUDA"), (False, "13.0", "a driver for CUDA 13.0"), (True, "13.0", "no kernel image")],
)
def test_a_card_that_torch_cannot_use_is_named_once_with_the_way_out(machine, monkeypatch, available, built_for, cause):
    machine(True, available, built_for)
    monkeypatch.setattr(weights, "warn", (said := []).append)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    (warning,) = said
    assert cause in warning and "install the build of torch" in warning
    with pytest.raises(DemurError, match=cause):
        choose_device("cuda")


def test_nothing_is_said_on_a_machine_with_no_card(machine, monkeypatch):
    machine(False, False, "13.0")
    monkeypatch.setattr(weights, "warn", pytest.fail)
    assert choose_device("auto") == torch.device("cpu")


def test_more_processes_than_gpus_are_refused(monkeypatch):
    trainer = new_trainer()
    evaluator = SupervisedEvaluator("cpu", trainer.data_loader, trainer.network)
    trainer.state.device = CUDA
    monkeypatch.setattr(processes, "count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(DemurError, match="2 processes for 1 GPU; set --nproc_per_node to 1"):
        distribute(trainer, evaluator)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_the_gradient_scaler_is_resumed(tmp_path, monkeypatch):
    first, resumed = new_trainer(1, amp=True), new_trainer(2, amp=True)
    evaluator = SimpleNamespace(network=first.network, state=SimpleNamespace(key_metric_name="qwk", metrics={"qwk": 1}))
    checkpoints = CheckpointHandler(tmp_path, evaluator, WarmCosine(first.optimizer, 0))
    checkpoints.attach(first)
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda: torch.amp.GradScaler("cpu", init_scale=8))
    first.run()
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", lambda: torch.amp.GradScaler("cpu", init_scale=1024))
    evaluator.network = resumed.network
    checkpoints.restore(resumed)
    resumed.run()
    assert resumed.scaler.get_scale() == 8


def test_features_for_a_calibration_are_computed_without_tf32(monkeypatch):
    encoder, allowed = FrozenEncoder("test_resnet", [32, 32]), []
    encoder.model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cudnn.allow_tf32))
    monkeypatch.setattr(frozen, "without_tf32", lambda _: weights.without_tf32(CUDA))
    encoder.summarise(torch.rand(1, 3, 32, 32).numpy())
    assert allowed == [False] and torch.backends.cudnn.allow_tf32


def train(out, **settings):
    small = {"backbone": "test_resnet", "image_size": [32, 64], "drawn_patients": 20, "batch_size": 8, "epochs": 1}
    settings = small | {"score_test": False, "bfloat16": False, "device": "cpu"} | settings
    assert run_cli("train", "knee_kl", "--out", out, *(f"--set={k}={json.dumps(v)}" for k, v in settings.items())) == 0
    return torch.load(out / "models/model.pt")


@pytest.mark.slow
@pytest.mark.usefixtures("without_graphs")
def test_loader_workers_leave_the_weights_as_they_would_be(tmp_path):
    torch.testing.assert_close(train(tmp_path / "two", workers=2), train(tmp_path / "none", workers=0))


class Small(Traceable):
    def __init__(self):
        super().__init__((1, 4, 4))
        self.layer = nn.Conv2d(1, 2, 4)

    def forward(self, images):
        return {"logits": self.layer(images).flatten(1)[:, None]}


@pytest.mark.slow
def test_a_compiled_network_keeps_its_answers_and_the_names_of_its_weights():
    graphs, network, images = [], Small(), torch.rand(2, 1, 4, 4)
    expected = network(images)

    def eagerly(graph, _):
        graphs.append(graph)
        return graph.forward

    with torch.compiler.set_stance(force_backend=eagerly):  # the default backend would take a minute
        compiled = place_network(network, torch.device("cpu"), compile=True)
        torch.testing.assert_close(compiled(images), expected)
    assert graphs and set(compiled.state_dict()) == {"layer.weight", "layer.bias"}


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("check_gpu")


@pytest.mark.slow
@pytest.mark.usefixtures("without_graphs")
def test_the_gpu_check_passes_with_the_cpu_in_the_gpus_place(check_gpu, tmp_path, capsys):
    small = {"backbone": "test_resnet", "image_size": [32, 64], "find_knees": False, "epochs": 1}
    images = save_png(tmp_path / "knee.png", knee())
    assert check_gpu.check("knee_kl", SimpleNamespace(device="cpu", images=images, patients=10, set=small), tmp_path)
    said = capsys.readouterr().out
    assert "shipped: all 1 rows agree" in said and "trained: all 20 rows agree" in said


def test_the_gpu_check_fails_if_one_bundle_disagrees(check_gpu, monkeypatch, capsys, caplog):
    monkeypatch.setattr(check_gpu, "check", lambda name, *_: name != "bone_findings")
    monkeypatch.setattr("sys.argv", ["check_gpu.py", "--device=cpu"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # the script changes this, and the logger's level
    with caplog.at_level("INFO", "demur"), pytest.raises(SystemExit, match="1"):
        check_gpu.main()
    assert "Disagreement in bone_findings" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "rows"), [({"p1": 0.7001}, 0), ({"p1": 0.71}, 1), ({"p1": float("nan")}, 1), ({"status": "referred"}, 1)]
)
def test_the_gpu_check_counts_a_row_with_another_decision_or_probability(check_gpu, change, rows):
    answer = {"image": "a", "target": "t", "prediction": 1, "set": "1", "status": "accepted", "p0": 0.3, "p1": 0.7}
    refused = {"image": "b", "target": "t", "status": "refused"}
    assert check_gpu.disagreement(pd.DataFrame([answer, refused]), pd.DataFrame([answer | change, refused]))[0] == rows
