import pytest
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

from demur.bundle.folder import Bundle
from demur.networks import HybridNet
from demur.networks.hybrid import PatchTransformer
from demur.networks.intensity import Normalise
from demur.networks.weights import load_weights, save_tensors
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.targets import Target

FINDINGS = Bundle.find("bone_findings").trainable_targets


def small(targets=FINDINGS, **settings):
    torch.manual_seed(0)
    return HybridNet(targets, "resnet10t", [64, 64], stage=3, patch=2, depth=2, **settings)


@pytest.mark.parametrize(("bundle", "keras_layers", "boxes"), [("bone_abnormality", 100, 0), ("bone_findings", 300, 5)])
def test_the_papers_networks_build_and_freeze_as_many_layers_as_keras_counts(bundle, keras_layers, boxes):
    found = Bundle.find(bundle)
    paper = read_json(found.config("train"))["presets"]["paper"]
    keys = ("backbone", "image_size", "stage", "patch", "positional_encoding", "box_head", "freeze_through")
    network = HybridNet(found.trainable_targets, **{key: paper[key] for key in keys}).train()
    frozen = [name for name, weight in network.backbone.named_parameters() if not weight.requires_grad]
    dense_layers = sum(name.endswith("conv2.weight") for name in frozen)
    transitions = sum("transition" in name and name.endswith("conv.weight") for name in frozen)
    assert 0 <= keras_layers - (7 + 7 * dense_layers + 4 * transitions) < 7
    norms = [layer for layer in network.backbone.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    assert all(layer.training == layer.weight.requires_grad for layer in norms)
    with torch.no_grad():
        outputs = network.eval()(torch.rand(1, 1, 256, 256))
    assert outputs["logits"].shape == (1, len(found.trainable_targets), 2)
    assert outputs.get("candidates", torch.empty(1, 1, 0)).shape[2] == boxes


def test_a_layer_that_the_backbone_lacks_cannot_be_frozen():
    with pytest.raises(DemurError, match=r"no such layer; give a resolution .*layer1"):
        small(freeze_through="denseblock2")


@pytest.mark.parametrize("encoded", [False, True])
def test_only_positional_encoding_lets_the_class_token_tell_where_a_patch_is(encoded):
    torch.manual_seed(0)
    transformer = PatchTransformer(4, 1, [3, 3] if encoded else None, 32, 2).eval()
    features = torch.randn(1, 4, 3, 3)
    same = torch.allclose(transformer(features)[:, 0], transformer(features.flip(3))[:, 0], atol=1e-5)
    assert same != encoded


def test_exclusive_findings_share_one_softmax():
    images = torch.rand(2, 1, 64, 64)
    odds = small().eval()(images)["logits"][..., 1]
    torch.testing.assert_close(small(exclusive=True).eval()(images)["logits"].softmax(2)[..., 1], odds.softmax(1))


def test_a_crop_is_normalised_as_its_part_of_the_whole_is():
    image = torch.rand(1, 1, 200, 200) * torch.linspace(0, 1, 200)
    whole, crop = (Normalise("detail")(each) for each in (image, image[..., 40:168, 40:168]))
    torch.testing.assert_close(crop[..., 40:-40, 40:-40], whole[..., 80:128, 80:128], atol=1e-3, rtol=0)


def test_explaining_gives_both_maps_and_leaves_a_frozen_network_as_it_was():
    network, image = small(box_head="dense", freeze_through="all").eval(), torch.rand(1, 1, 64, 64)
    before, maps = network(image)["logits"], network.explain(image)
    assert {title: tuple(each.shape) for title, each in maps.items()} == {"Grad-CAM": (4, 4), "Attention": (2, 2)}
    assert 0 < maps["Attention"].sum() < 1 and maps["Grad-CAM"].min() >= 0
    with torch.inference_mode():
        torch.testing.assert_close(network(image)["logits"], before.detach())


def test_fine_tuning_keeps_shared_targets_and_starts_a_new_one_from_the_first(tmp_path):
    parent, image = small(FINDINGS[:2], box_head="dense").eval(), torch.rand(1, 1, 64, 64)
    save_tensors(parent.state_dict(), tmp_path / "model.pt")
    child = small([FINDINGS[1], Target("abnormal")], box_head="dense").eval()
    with pytest.raises(DemurError, match="does not fit"):
        load_weights(child, tmp_path / "model.pt")
    load_weights(child, tmp_path / "model.pt", other_targets=True)
    torch.testing.assert_close(child(image)["logits"], parent(image)["logits"].flip(1))


def test_the_transformer_has_six_blocks_of_eight_heads_128_wide_with_an_mlp_of_256():
    blocks = HybridNet(FINDINGS, "resnet10t", [128, 128]).transformer.blocks
    assert [(block.attn.num_heads, *block.mlp.fc1.weight.shape) for block in blocks] == [(8, 256, 128)] * 6
    assert all(isinstance(block.mlp.act, torch.nn.GELU) for block in blocks)
    rates = [getattr(block.drop_path1, "drop_prob", 0) for block in blocks]
    assert rates == pytest.approx([0, 0.02, 0.04, 0.06, 0.08, 0.1])


def test_the_attention_map_is_what_timms_blocks_give_the_class_token():
    torch.manual_seed(0)
    transformer, features, seen = PatchTransformer(4, 2, (2, 3), 32, 2).eval(), 5 * torch.randn(2, 4, 4, 6), []
    ours = transformer.attention(features)
    for block in transformer.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: seen.append(weights))
    transformer(features)
    torch.testing.assert_close(ours, torch.stack(seen).mean((0, 2))[:, 0, 1:].view(2, 2, 3))


def test_imagenet_normalisation_is_torchvisions_with_grey_in_all_three_channels():
    images = torch.rand(2, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    expected = normalize(images.expand(-1, 3, -1, -1), IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    torch.testing.assert_close(Normalise("imagenet")(images), expected)
