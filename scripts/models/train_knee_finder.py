"""Train the joint detector of `knee_kl`.

    python scripts/models/train_knee_finder.py DATA bundles/knee_kl/models/finder.pt

DATA holds knee_oai and bone_fracatlas. Only their training rows are used: knee crops, and radiographs of hands,
hips and shoulders as scenes with no knee. No box is labelled by anyone: each is where a crop was pasted.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from demur.anatomy.knee.framing import is_negative
from demur.imaging import read_image
from demur.imaging.geometry import resize
from demur.networks.joint_detector import JointDetector
from demur.system.console import progress, track
from knee_scenes import CROP_PIXELS, draw_scene

BATCH = 32


def load_knees(folder: Path) -> list[np.ndarray]:
    """Each grade about equally often, so that a joint with no space left is found as well as a healthy one."""
    rows = pd.read_csv(folder / "labels.csv").query("split == 'train'")
    names = rows.groupby("kl").sample(700, replace=True, random_state=0).image.tolist()
    crops = [resize(read_image(folder / name).grey, (CROP_PIXELS, CROP_PIXELS)) for name in track(names, "Knees")]
    return [1 - crop if is_negative(crop) else crop for crop in crops]


def load_others(folder: Path) -> list[np.ndarray]:
    rows = pd.read_csv(folder / "labels.csv").query("split == 'train' and body_part in ['hand', 'hip', 'shoulder']")
    return [read_image(folder / name).grey for name in track(rows.image.tolist(), "Other bones")]


def detection_loss(maps: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    positive, judged = target[:, 0], target[:, 5]
    score = functional.binary_cross_entropy_with_logits(maps[:, 0], positive, judged, reduction="sum")
    near = positive + (1 - judged)
    error = functional.smooth_l1_loss(maps[:, 1:], target[:, 1:5], reduction="none", beta=0.05)
    box = ((error[:, :2].sum(1) + 5 * error[:, 2:].sum(1)) * near).sum() / near.sum().clamp(min=1)
    return score / positive.sum().clamp(min=1) + box


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    knees, others = load_knees(arguments.data / "knee_oai"), load_others(arguments.data / "bone_fracatlas")
    network = JointDetector(pretrained=True).to(memory_format=torch.channels_last)
    network.head[-1].bias.data = torch.tensor([-4.0, 0, 0, 0, 0])
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, arguments.steps, pct_start=0.1)
    with progress("Training", arguments.steps) as advance:
        for _ in range(arguments.steps):
            pairs = zip(rng.integers(len(knees), size=BATCH), rng.integers(len(others), size=BATCH), strict=True)
            scenes, targets = zip(*(draw_scene(knees[k], others[o], rng) for k, o in pairs), strict=True)
            loss = detection_loss(network(torch.tensor(np.stack(scenes))[:, None]), torch.tensor(np.stack(targets)))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            advance(f"loss {loss.item():.3f}")
    torch.save(network.half().state_dict(), arguments.out)


if __name__ == "__main__":
    main()
