import numpy as np
import pytest
import timm
import torch
from scipy import special, stats

from demur.engines import Augmentation
from demur.networks import FrozenEncoder, Screener, dinov2
from demur.networks.intensity import Normalise, blur
from demur.synthetic.retinas import draw_retina
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.predictions import spread_scores

DISEASES = [Target(name) for name in ("glaucoma", "dr", "amd")]
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    return FrozenEncoder("test_vit", [32, 32], ["token", "max"], 2, augmentation=Augmentation(zoom=1.1, colour=0.1))


def screener(encoder, method, **settings):
    torch.manual_seed(1)
    network = Screener(DISEASES, encoder, method, **settings).eval().requires_grad_(False)
    for weight in network.heads.parameters():
        weight.normal_(std=0.1)
    return network


@pytest.mark.parametrize(("method", "samples"), [("ensemble", 5), ("mc_dropout", 50)])
def test_one_backbone_pass_gives_what_a_pass_for_each_disease_and_sample_gives(encoder, method, samples):
    network, passes = screener(encoder, method), []
    with encoder.model.patch_embed.register_forward_hook(lambda *_: passes.append(1)):
        shared = network(IMAGES)["logits"]
    assert len(passes) == 1 and shared.shape == (3, 3, samples, 2)
    for disease, layer in enumerate(network.heads.linear.values()):
        for sample in range(0, samples, samples // 5):
            features, head = encoder(IMAGES)[:, 0], 1 + sample
            if method == "mc_dropout":
                features, head = features * network.masks[sample], 0
            apart = features @ layer.weight[head] + layer.bias[head]
            torch.testing.assert_close(shared[:, disease, sample, 1], apart, atol=1e-5, rtol=0)


def test_dropout_is_on_in_mc_dropout_at_its_stated_rate_and_off_in_one_pass(encoder):
    network = screener(encoder, "mc_dropout", passes=2000)
    odds = network(IMAGES)["logits"][:, 0, :, 1]
    terms = encoder(IMAGES)[:, 0] * network.heads.linear["for_glaucoma"].weight[0]
    torch.testing.assert_close(odds.var(1), terms.square().sum(1) * 0.1 / 0.9, rtol=0.1, atol=0)
    single = screener(encoder, "msp")(IMAGES)["logits"][:, 0, 1]
    assert ((odds.mean(1) - single).abs() < 0.1 * odds.std(1)).all()


@pytest.mark.parametrize("method", ["msp", "mc_dropout", "tta", "ensemble"])
def test_a_photo_gets_the_same_samples_in_any_batch_and_from_the_cache(encoder, method):
    network = screener(encoder, method, views=3)
    together = network(IMAGES)["logits"]
    torch.manual_seed(5)
    torch.testing.assert_close(network(IMAGES[2:])["logits"], together[2:], atol=1e-5, rtol=0)
    cached = np.stack([encoder.summarise(IMAGES[2:].numpy(), seed)[0, encoder.columns] for seed in network.seeds])
    torch.testing.assert_close(network(torch.from_numpy(cached)[None])["logits"], together[2:], atol=1e-5, rtol=0)
    assert method == "msp" or (together[..., 1].std(2) > 1e-4).all()


def test_the_scores_of_samples_are_the_papers():
    p = np.random.default_rng(0).random((6, 5))
    scores = spread_scores(np.stack([1 - p, p], -1))
    mean, entropy = p.mean(1), stats.bernoulli.entropy
    expected = {
        "variance": p.var(1),
        "epistemic": p.var(1),
        "aleatoric": (p * (1 - p)).mean(1),
        "total": mean * (1 - mean),  # by the law of total variance
        "expected_entropy": entropy(p).mean(1),
        "mutual_information": (special.rel_entr(p, mean[:, None]) + special.rel_entr(1 - p, 1 - mean[:, None])).mean(1),
    }
    assert scores.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values)


def test_retfound_green_loads_from_a_file_and_gives_what_its_authors_code_gives(tmp_path):
    theirs = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=(392, 392), num_classes=0).eval()
    torch.nn.init.normal_(theirs.norm.weight)
    torch.save(theirs.state_dict(), tmp_path / "green.pth")
    theirs.global_pool = "avg"
    ours = FrozenEncoder("retfound_green", [392, 392], file=str(tmp_path / "green.pth"), pretrained=True)
    image = torch.rand(1, 3, 392, 392)
    with torch.no_grad():
        torch.testing.assert_close(ours(image)[:, 0], theirs((image - 0.5) / 0.5), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "message"),
    [(None, "give your own copy as backbone_file"), ("absent.pth", "does not exist"), ("other.pth", "lacks ")],
)
def test_retfound_green_is_never_silently_random(tmp_path, name, message):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(DemurError, match=message):
        FrozenEncoder("retfound_green", [28, 28], file=name and str(tmp_path / name), pretrained=True)


def test_dinov2_is_refused_if_its_hash_differs_and_names_the_way_out_if_it_cannot_be_fetched(tmp_path, monkeypatch):
    (tmp_path / dinov2.IN_BUNDLE).write_bytes(b"something else")
    with pytest.raises(DemurError, match="is not the file that the heads were trained on"):
        dinov2.find_file(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DemurError, match="demur export BUNDLE --out FOLDER --with-torch"):
        dinov2.find_file(None)


def test_even_normalisation_takes_out_most_of_what_sharpening_changes():
    photo = torch.tensor(draw_retina({"dr": 1}, "L", np.random.default_rng(0), 192) / 255).float().movedim(2, 0)[None]
    sharpened = 2 * photo - blur(photo, 1)

    def change(kind):
        before, after = (Normalise(kind)(each)[..., 48:144, 48:144] for each in (photo, sharpened))
        return (after - before).std() / before.std()

    assert change("retinal_even") < 0.7 * change("retinal")
