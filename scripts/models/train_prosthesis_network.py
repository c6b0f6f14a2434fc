"""Train the small network that recognises a knee prosthesis.

    python scripts/models/train_prosthesis_network.py DATA bundles/knee_kl/models/prosthesis.npz
    python scripts/models/make_graphs.py knee_kl

DATA holds knee_oai, bone_fracatlas and fundus_odir, of which only training rows are used. The network sees no real
prosthesis: all its metal is simulated. Images that are also in DATA/knee_ungradable are left out.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from demur.anatomy.knee.prosthesis import STRIDES
from demur.anatomy.measures import is_negative, thumbnail
from demur.bundle.folder import Bundle
from demur.imaging import read_image
from demur.imaging.geometry import Box, cut, resize
from demur.imaging.picture import stretch
from demur.inference import load_predictor
from demur.synthetic.knees import draw_knee
from demur.system.console import track
from prosthesis_scenes import CANVAS, film_patch, knee_patch

CHANNELS = (1, 8, 16, 24, 32, 32)
BATCH = 64


def load_knees(data: Path, rng: np.random.Generator) -> list[np.ndarray]:
    """Each grade about equally often, so that dense, worn bone is not taken for metal; and some synthetic knees."""
    rows = pd.read_csv(data / "knee_oai/labels.csv").query("split == 'train'")
    names = rows.groupby("kl").sample(400, replace=True, random_state=0).image.tolist()
    knees = [read_image(data / "knee_oai" / name).grey for name in track(names, "Knees")]
    knees += [draw_knee(rng.uniform(0, 4.4), "L", rng) / 255 for _ in range(80)]
    crops = [resize(knee, (CANVAS, CANVAS)) for knee in knees]
    return [1 - crop if is_negative(crop) else crop for crop in crops]


def load_limbs(data: Path, query: str, count: int) -> list[np.ndarray]:
    rows = pd.read_csv(data / "bone_fracatlas/labels.csv").query(f"split == 'train' and implant == 0 and {query}")
    held_out = {f"images/{path.name}" for path in data.glob("knee_ungradable/images/*")}
    names = rows[~rows.image.isin(held_out)].sample(count, random_state=0).image.tolist()
    return [read_image(data / "bone_fracatlas" / name).grey for name in track(names, "Limbs")]


def find_knees(legs: list[np.ndarray]) -> list[np.ndarray]:
    """A second hospital's knees, which are sharper and have air beside them, framed by the shipped finder."""
    finder = load_predictor(Bundle.find("knee_kl")).locator
    crops = []
    for leg in track(legs, "Finding knees"):
        small = thumbnail(leg, 220)
        boxes = [knee.box for knee in finder.search(small) if knee.score > 0.995]
        enlarged = (Box(*np.multiply(box, len(leg) / len(small))) for box in boxes)
        crops += [stretch(cut(leg, box, (CANVAS, CANVAS))) for box in enlarged]
    return crops


def load_retinas(data: Path) -> list[np.ndarray]:
    names = pd.read_csv(data / "fundus_odir/labels.csv").query("split == 'train'").sample(40, random_state=0).image
    return [read_image(data / "fundus_odir" / name).grey for name in names]


def make_patches(data: Path, count: int, rng: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Patches (N, 1, H, W), centred on 0, and whether each has metal."""
    legs = load_limbs(data, "body_part == 'leg'", 600)
    knees = load_knees(data, rng) + 5 * find_knees(legs)
    others = load_limbs(data, "body_part != 'leg'", 400) + load_retinas(data)
    films = [thumbnail(film, 320) for film in legs + others]
    has_metal = rng.random(count) < 0.4
    patches = []
    for metal in track(has_metal.tolist(), "Patches"):
        sources, make = (knees, knee_patch) if rng.random() < 0.6 else (films, film_patch)
        patches.append(make(sources[rng.integers(len(sources))], metal, rng))
    return torch.tensor(np.stack(patches))[:, None] - 0.5, torch.tensor(has_metal).float()


def build_network() -> nn.Sequential:
    blocks = [
        nn.Sequential(nn.Conv2d(before, after, 3, stride, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True))
        for before, after, stride in zip(CHANNELS[:-1], CHANNELS[1:], STRIDES, strict=True)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(CHANNELS[-1], 1))


def train(network: nn.Module, patches: torch.Tensor, has_metal: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.1)
    for step in track(range(steps), "Training"):
        chosen = torch.randint(len(patches), (BATCH,))
        batch = patches[chosen].flip(-1) if step % 2 else patches[chosen]
        loss = nn.functional.binary_cross_entropy_with_logits(network(batch)[:, 0], has_metal[chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def save(network: nn.Sequential, path: Path) -> None:
    """With each normalisation folded into its convolution, as `demur.anatomy.knee.prosthesis` reads them."""
    network.eval()
    weights = {"kernel": network[-1].weight[0], "bias": network[-1].bias[0]}
    for layer, (convolution, normalisation, _) in enumerate(network[: len(STRIDES)]):
        fused = fuse_conv_bn_eval(convolution, normalisation)
        weights |= {f"kernel{layer}": fused.weight.permute(1, 2, 3, 0), f"bias{layer}": fused.bias}
    np.savez(path, **{name: values.detach().half().contiguous().numpy() for name, values in weights.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--patches", type=int, default=24000)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    patches, has_metal = make_patches(arguments.data, arguments.patches, np.random.default_rng(0))
    network = build_network().to(memory_format=torch.channels_last)
    train(network, patches, has_metal, arguments.steps)
    save(network, arguments.out)


if __name__ == "__main__":
    main()
