"""What MONAI's tutorials would have a user write for knee_kl's network. benchmark_speed.py measures against it.

It has the same network, loss, frame, batch and kinds of augmentation. It does less than Demur: it looks for
no knee, calibrates nothing and tracks nothing.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, ValidationHandler

from demur.bundle.folder import Bundle
from demur.config.settings import preset_values
from demur.losses import ClinNetLoss
from demur.networks import ClinNet
from demur.system.files import read_json

KNEE = Bundle.find("knee_kl")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def network_of(preset: dict[str, Any]) -> ClinNet:
    keys = ("backbone", "stage", "image_size", "normalisation", "own_statistics", "asymmetry", "memory", "evidential")
    return ClinNet(**{key: preset[key] for key in keys}).to(DEVICE)


def preparation(size: list[int], reader: str) -> list[transforms.Transform]:
    return [
        transforms.LoadImaged("image", reader=reader, ensure_channel_first=True),
        transforms.Transposed("image", (0, 2, 1)),
        transforms.Resized("image", (size[1], size[1])),
        transforms.CenterSpatialCropd("image", size),
        transforms.ScaleIntensityd("image"),
    ]


def stock_trainer(table: Path, preset_name: str, workers: int, out: Path) -> SupervisedTrainer:
    preset, rows = preset_values(KNEE.read_config("train")["presets"], preset_name), pd.read_csv(table)
    size, network = preset["image_size"], network_of(preset)
    augmentation = [
        transforms.RandFlipd("image", 0.5, spatial_axis=1),
        transforms.RandAffined("image", prob=1, rotate_range=0.1, translate_range=9, scale_range=0.1),
        transforms.RandAdjustContrastd("image", 1, gamma=(0.67, 1.5)),
        transforms.RandScaleIntensityd("image", 0.1, prob=1),
        transforms.RandShiftIntensityd("image", 0.05, prob=1),
        transforms.RandGaussianSmoothd("image", prob=0.15),
        transforms.RandGaussianNoised("image", 0.15, std=0.02),
        transforms.RandCoarseDropoutd("image", 1, size[0] // 5, prob=0.1),
    ]

    def loader(split: str, more: list[Any]) -> DataLoader:
        items = [{"image": table.parent / row.image, "label": row.kl} for row in rows[rows.split == split].itertuples()]
        cached = CacheDataset(items, transforms.Compose(preparation(size, "PydicomReader") + more), num_workers=2)
        options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE.type == "cuda"}
        return DataLoader(cached, batch_size=preset["batch_size"], shuffle=bool(more), **options)

    def prepare(batch: dict[str, Any], device: torch.device, non_blocking: bool) -> tuple[Any, Any]:
        labels = batch["label"].to(device)
        return batch["image"].to(device), {"label": labels[:, None], "side": torch.ones_like(labels)}

    optimizer = torch.optim.AdamW(network.parameters(), preset["learning_rate"])
    shared = {"device": DEVICE, "network": network, "prepare_batch": prepare, "amp": DEVICE.type == "cuda"}
    evaluator = SupervisedEvaluator(val_data_loader=loader("val", []), decollate=False, **shared)
    saver = CheckpointSaver(str(out), {"network": network, "optimizer": optimizer}, save_interval=1, n_saved=1)
    return SupervisedTrainer(
        max_epochs=1000,
        train_data_loader=loader("train", augmentation),
        optimizer=optimizer,
        loss_function=ClinNetLoss(),
        train_handlers=[ValidationHandler(1, evaluator), saver],
        decollate=False,
        **shared,
    )


def predict(folder: Path, out: Path, workers: int) -> None:
    settings, files = read_json(KNEE.config("inference")), sorted(folder.iterdir())
    network = network_of(settings).eval()
    network.load_state_dict(torch.load(KNEE.weights))
    steps = transforms.Compose(preparation(settings["image_size"], "PILReader"))
    loader = DataLoader(Dataset([{"image": file} for file in files], steps), batch_size=16, num_workers=workers)

    with torch.no_grad():
        grades = torch.cat([network(batch["image"].to(DEVICE))["logits"][:, 0].argmax(1) for batch in loader])
    pd.DataFrame({"image": files, "grade": grades.tolist()}).to_csv(out)


if __name__ == "__main__":
    predict(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
