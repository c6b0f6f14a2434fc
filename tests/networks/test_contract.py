"""What every network owes the rest of Demur, as `demur.network_outputs` states it."""

import pytest
import torch

from demur.engines import Augmentation
from demur.network_outputs import NetworkOutputs
from demur.networks import ClinNet, FrozenEncoder, HybridNet, Screener, TrainedEncoder, averaged
from demur.targets import Target

SIZE = [32, 64]
DISEASES = [Target("a"), Target("b")]
FINDINGS = [Target("a", boxes="own"), Target("b", boxes="own")]


def clinnet(**parts):
    return ClinNet("test_resnet", 5, SIZE, 3, "local", **parts)


def hybrid(box_head, **settings):
    return HybridNet(FINDINGS, "test_resnet", SIZE, 3, 1, box_head=box_head, width=16, depth=1, **settings)


def trained(method):
    return Screener(DISEASES, TrainedEncoder("test_resnet", SIZE, 3, augmentation=Augmentation()), method, views=1)


NETWORKS = {  # how to make each, and the shape of its answer for one image
    "ClinNet": (clinnet, (1, 4)),
    "softmax baseline": (lambda: clinnet(asymmetry=False, memory=False, evidential=False), (1, 5)),
    "hybrid": (lambda: hybrid("none"), (2, 2)),
    "hybrid with slots": (lambda: hybrid("slots"), (2, 2)),
    "hybrid with a dense head": (lambda: hybrid("dense", outlined=["b"], normalisation="detail"), (2, 2)),
    "frozen screener": (lambda: Screener(DISEASES, FrozenEncoder("test_resnet", SIZE), "ensemble"), (2, 5, 2)),
    "trained screener": (lambda: trained("ensemble"), (2, 5, 2)),
    "trained screener with views": (lambda: trained("tta"), (2, 2, 2)),
    "mirrored ClinNet": (lambda: averaged(clinnet(), mirror=True), (1, 4)),
    "ensemble of hybrids": (lambda: averaged(hybrid("dense"), mirror=True, members=3), (2, 3, 2)),
}


@pytest.fixture(params=NETWORKS, scope="module")
def case(request):
    torch.manual_seed(0)
    make, shape = NETWORKS[request.param]
    network = make().eval().requires_grad_(False)
    return network, torch.rand(3, *network.frame), shape


def test_the_outputs_have_the_stated_shapes(case):
    network, images, shape = case
    outputs = NetworkOutputs.of(network(images))
    assert outputs.answer.shape == (3, *shape) and outputs.features.ndim == 2
    assert outputs.descriptor is None or outputs.descriptor.ndim == 2
    assert outputs.candidates is None or (outputs.candidates.shape[1], outputs.candidates.shape[3]) == (shape[0], 5)
    assert outputs.attention is None or torch.allclose(outputs.attention.sum((2, 3)), torch.tensor(1.0))


def test_an_image_gets_the_same_answer_in_any_batch(case):
    network, images, _ = case
    together, alone = (NetworkOutputs.of(network(batch)) for batch in (images, images[2:]))
    torch.testing.assert_close(alone.answer, together.answer[2:], atol=1e-4, rtol=0)
    torch.testing.assert_close(alone.features, together.features[2:], atol=1e-4, rtol=0)


def test_a_blank_image_gives_finite_outputs(case):
    network, images, _ = case
    assert all(output.isfinite().all() for output in network(torch.zeros_like(images[:1])).values())


def test_under_autocast_the_answer_stays_near_that_in_float32(case):
    network, images, _ = case
    with torch.autocast("cpu", torch.bfloat16):
        lowered = NetworkOutputs.of(network(images)).answer
    torch.testing.assert_close(lowered.float(), NetworkOutputs.of(network(images)).answer, atol=0.1, rtol=0.05)
