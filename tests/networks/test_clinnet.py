import itertools
import json

import pytest
import timm
import torch
from torch import distributed, multiprocessing

from demur.losses import ClinNetLoss
from demur.networks import ClinNet
from demur.networks.clinnet import AsymmetryEncoder, EvidentialHead, MemoryBank
from demur.system.errors import DemurError
from samples import ROOT

TRUTH = {"label": torch.tensor([[0], [3]]), "side": torch.tensor([1.0, -1.0])}


@pytest.mark.parametrize(("asymmetry", "memory", "evidential"), list(itertools.product([False, True], repeat=3)))
def test_every_combination_of_parts_trains_every_parameter(asymmetry, memory, evidential):
    network = ClinNet("resnet10t", stage=2, asymmetry=asymmetry, memory=memory, evidential=evidential)
    outputs = network(torch.rand(2, 1, 32, 64))
    assert outputs["nig" if evidential else "logits"].shape == (2, 1, 4 if evidential else 5)
    assert outputs["attention"].shape == (2, 2 if asymmetry else 1, 4, 8)
    assert ("similarity" in outputs) == memory
    ClinNetLoss()(outputs, TRUTH).backward()
    assert all(parameter.grad is not None and parameter.grad.isfinite().all() for parameter in network.parameters())


PAPER = json.loads((ROOT / "bundles/knee_kl/configs/train.json").read_text())["presets"]["paper"]["backbone"]
BASELINES = [
    "efficientnet_b0",
    "inception_v3",
    "swin_tiny_patch4_window7_224",
    "vgg16",
    "densenet121",
    "vit_tiny_patch16_224",
]


@pytest.mark.parametrize("name", [PAPER, *BASELINES])
def test_the_papers_backbones_build_and_run(name):
    with torch.no_grad():
        outputs = ClinNet(name, image_size=[128, 128]).eval()(torch.rand(1, 1, 128, 128))
    assert outputs["nig"].isfinite().all()
    assert outputs["attention"].shape[-1] == outputs["attention"].shape[-2] <= 8


def test_a_failed_download_is_an_error_with_a_way_out(monkeypatch):
    def offline(*arguments, **options):
        raise ConnectionError

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(DemurError, match=r"could not be downloaded.*pretrained to false"):
        ClinNet("resnet18.a1_in1k", pretrained=True)


def test_the_encoder_pools_by_attention_and_adds_the_absolute_difference():
    encoder = AsymmetryEncoder(2)
    encoder.mlp = torch.nn.Identity()
    encoder.attend.weight.data = 100 * torch.eye(2)[..., None, None]
    h, attention = encoder(torch.tensor([[[[3.0, 1.0]], [[0.0, 5.0]]]]))
    torch.testing.assert_close(attention, torch.tensor([[[[1.0, 0.0]], [[0.0, 1.0]]]]))
    torch.testing.assert_close(h, torch.tensor([[3.0, 0, 1, 5, 2, 5]]))


def test_the_head_stays_valid_and_in_float32_under_mixed_precision():
    with torch.autocast("cpu", torch.bfloat16):
        nig = EvidentialHead(4, 1.0)(1e6 * torch.randn(64, 4).bfloat16())
    assert nig.dtype == torch.float32
    assert (nig[:, 1:] > torch.tensor([0, 1, 0])).all()


def test_a_training_step_runs_under_mixed_precision_with_a_float32_loss():
    network = ClinNet("resnet10t", stage=2, normalisation="local")
    with torch.autocast("cpu", torch.bfloat16):
        outputs = network(torch.rand(2, 1, 16, 32))
        loss = ClinNetLoss()(outputs, TRUTH)
    loss.backward()
    network.memory.update(outputs["descriptor"], TRUTH["label"][:, 0])
    assert loss.dtype == torch.float32 and loss.isfinite()
    assert network.memory.prototypes.any(1).tolist() == [True, False, False, True, False]


def test_prototypes_are_moving_averages_that_move_only_in_training():
    bank = MemoryBank(3, 2, momentum=0.5)
    bank.update(torch.tensor([[3.0, 4.0]]), torch.tensor([1]))
    bank.update(torch.tensor([[9.0, 0.0]]), torch.tensor([1]))
    bank.eval().update(torch.ones(1, 2), torch.tensor([0]))
    torch.testing.assert_close(bank.prototypes, torch.tensor([[0, 0], [0.65, 0.2], [0, 0]]))
    torch.testing.assert_close(bank(torch.tensor([[6.5, 2.0]]))[1], torch.tensor([[0.0, 1, 0]]))


def test_two_processes_keep_the_prototypes_that_one_would(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    h, labels = torch.randn(7, 4), torch.tensor([0, 1, 1, 0, 2, 1, 2])

    def work(rank):
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=2, rank=rank)
        bank = MemoryBank(3, 4)
        bank.update(h[rank::2], labels[rank::2])
        torch.save(bank.prototypes, tmp_path / f"{rank}.pt")

    multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    alone = MemoryBank(3, 4)
    alone.update(h, labels)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), alone.prototypes)
