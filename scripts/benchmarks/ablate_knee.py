"""What each part of ClinNet adds to a softmax classifier:  python scripts/benchmarks/ablate_knee.py DATA/knee_oai

Every variant is trained alike on the cached feature maps of one frozen backbone, first with its ImageNet weights
and then with the shipped ones, and is scored on the validation split. Each figure is the mean over the seeds,
with an interval from resampling patients.
"""

import argparse
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import demur
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.engines import WarmCosine
from demur.evaluation.intervals import bootstrap
from demur.evaluation.metrics import quadratic_kappa
from demur.imaging import read_image
from demur.imaging.geometry import Box
from demur.inference import Reader
from demur.losses import ClinNetLoss
from demur.networks import ClinNet
from demur.networks.weights import load_weights
from demur.system.console import track
from demur.system.files import read_json
from demur.uncertainty.predictions import SCALINGS

VARIANTS = {
    "softmax baseline": (False, False, False),
    "with the asymmetry encoder": (True, False, False),
    "with the memory bank": (False, True, False),
    "with the evidential head": (False, False, True),
    "all three": (True, True, True),
}
SEEDS, EPOCHS, BATCH, TRAINING_KNEES = 3, 6, 64, 3000


class Stored(nn.Module):
    """Stands in for the backbone, whose maps are the input."""

    def forward(self, maps: Tensor) -> list[Tensor]:
        return [maps]


@torch.inference_mode()
def feature_maps(network: ClinNet, frames: Tensor) -> np.ndarray:
    network.eval().to(memory_format=torch.channels_last)
    batches = track(frames.split(16), "Feature maps")
    maps = torch.cat([network.backbone(network.normalise(batch))[-1] for batch in batches])
    return (maps / maps.std()).numpy()


def fit(network: ClinNet, maps: Tensor, cases: list[Case], loss: ClinNetLoss) -> None:
    labels = torch.tensor([[case.labels["kl"]] for case in cases])
    sides = torch.tensor([1.0 if case.side == "L" else -1.0 for case in cases])
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3, weight_decay=0.05, fused=True)
    schedule = WarmCosine(optimizer, EPOCHS * -(-len(maps) // BATCH), 0.05)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(maps)).split(BATCH):
            outputs = network(maps[rows])
            optimizer.zero_grad()
            loss(outputs, {"label": labels[rows], "side": sides[rows]}).backward()
            optimizer.step()
            schedule.step()
            if network.memory is not None:
                network.memory.update(outputs["descriptor"], labels[rows, 0])


def study(reader: Reader, maps: Tensor, train: list[Case], val: list[Case], recipe: dict) -> None:
    labels = np.array([case.labels["kl"] for case in val])
    patients = np.unique([case.patient for case in val], return_inverse=True)[1]
    predictions: dict[str, list[np.ndarray]] = {name: [] for name in VARIANTS}
    for name, seed in track([(name, seed) for name in VARIANTS for seed in range(SEEDS)], "Variants"):
        torch.manual_seed(seed)
        parts = dict(zip(("asymmetry", "memory", "evidential"), VARIANTS[name], strict=True))
        network = ClinNet(recipe["backbone"], stage=recipe["stage"], **parts)
        network.normalise, network.backbone = nn.Identity(), Stored()
        fit(network, maps[: len(train)], train, ClinNetLoss(likelihood_weight=recipe["likelihood_weight"]))
        with torch.no_grad():
            raw = network.eval()(maps[len(train) :])[network.answer][:, 0].double().numpy()
        # As in a bundle, but each half of the patients is scaled by the other.
        probabilities = np.empty((len(val), 5))
        for half in (patients % 2 == 0, patients % 2 == 1):
            probabilities[half] = SCALINGS[network.answer].fit(raw[~half], labels[~half], 5)(raw[half])
        predictions[name].append(reader.calibration.promises.predict(reader.targets[0], probabilities))

    def statistic(weights: np.ndarray) -> dict[str, list[float]]:
        def scores(predicted: np.ndarray) -> tuple[float, float]:
            confusion = np.bincount(5 * labels + predicted, weights, 25).reshape(5, 5)
            return quadratic_kappa(confusion), np.trace(confusion) / confusion.sum()

        means = {name: np.mean([scores(each) for each in runs], axis=0) for name, runs in predictions.items()}
        return {name: [mean[0], mean[0] - means["softmax baseline"][0], mean[1]] for name, mean in means.items()}

    print("| variant | QWK | over the baseline | accuracy |\n|---|---|---|---|")
    for name, e in bootstrap(statistic, patients).items():
        cells = [f"{e.value[i]:{f}} ({e.low[i]:{f}} to {e.high[i]:{f}})" for i, f in enumerate((".3f", "+.3f", ".1%"))]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    reader = demur.load("knee_kl", "cpu")
    recipe = read_json(reader.bundle.config("train"))["presets"]["compact"]
    cases = load_labelled(parser.parse_args().data, reader.targets)
    train, val = ([case for case in cases if case.split == split] for split in ("train", "val"))
    train = train[:TRAINING_KNEES]
    pictures = (read_image(case.path) for case in track(train + val, "Framing"))
    frames = torch.tensor(np.stack([reader.predictor.framing(each, Box.whole(each.pixels)) for each in pictures]))

    imagenet = ClinNet(
        recipe["backbone"], stage=recipe["stage"], normalisation=recipe["normalisation"], pretrained=True
    )
    shipped = load_weights(deepcopy(imagenet), reader.bundle.weights)
    for name, network in (("ImageNet", imagenet), ("shipped", shipped)):
        print(f"\nOn the frozen {name} backbone:\n")
        study(reader, torch.tensor(feature_maps(network, frames)), train, val, recipe)


if __name__ == "__main__":
    main()
