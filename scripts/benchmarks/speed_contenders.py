"""The timed sides of benchmark_speed.py, which starts each in a process of its own."""

import json
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator, SupervisedTrainer

from demur.bundle.folder import Bundle
from demur.inference.loading import load_predictor
from demur.networks import Screener
from demur.system.files import read_json
from demur.workflows.configs import run_config

_turn_began = 0.0


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def next_turn() -> None:
    """Print how long the last epoch took, with all that followed it, and wait to be told to go on."""
    global _turn_began
    seconds(lambda: None)
    print(time.perf_counter() - _turn_began, flush=True)
    if not sys.stdin.readline():
        raise SystemExit
    _turn_began = time.perf_counter()


def in_turns(trainer: Engine) -> Engine:
    trainer.add_event_handler(Events.EPOCH_STARTED, next_turn)
    return trainer


def bare_epochs(trainer: SupervisedTrainer, evaluator: Evaluator) -> None:
    """The limit: an epoch's steps and validation passes, on batches that already lie on the device."""
    device, network = trainer.state.device, trainer.network
    training = [trainer.prepare_batch(batch, device) for batch in islice(trainer.data_loader, 8)]
    validation = [evaluator.prepare_batch(batch, device)[0] for batch in evaluator.data_loader]
    while True:
        next_turn()
        network.train()
        for images, truth in islice(cycle(training), len(trainer.data_loader)):
            trainer.optimizer.zero_grad()
            with torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
                loss = trainer.loss_function(trainer.inferer(images, network), truth)
            loss.backward()
            trainer.optimizer.step()
        network.eval()
        with torch.no_grad(), torch.autocast("cuda", enabled=trainer.amp, **trainer.amp_kwargs):
            for images in validation:
                network(images)


def train(side: str, bundle: str, preset: str, table: str, out: str) -> None:
    if side.startswith("stock"):
        from stock_pipeline import stock_trainer

        in_turns(stock_trainer(Path(table), preset, int(side.split()[1]), Path(out))).run()
    found = Bundle.find(bundle)
    first = {"_target_": "__main__.in_turns", "trainer": "@trainer"}
    if side == "limit":
        first = {"_target_": "__main__.bare_epochs", "trainer": "@trainer", "evaluator": "@evaluator"}
    steps = [first, *read_json(found.config("train"))["run"]]
    settings = {"dataset_dir": table, "output_dir": out, "preset": preset, "epochs": 1000, "pretrained": False}
    if "batches" in read_json(found.config("train")):  # every epoch must be the same work as the limit's
        settings["crop_epochs"] = 0
    run_config(found, "train", settings | {"run": steps})


def fundus(rounds: str) -> None:
    """For one photo: the backbone alone; all that is sampled from one pass of it; and a pass for each sample."""
    predictor = load_predictor(Bundle.find("fundus_screening"), on_torch=True)
    network = next(part for part in predictor.network.modules() if isinstance(part, Screener))
    photo = torch.rand(1, *predictor.frame, device=predictor.runtime.device)
    backbone, heads = network.encoder.backbone, network.heads

    def shared() -> None:
        summary = network.encoder(photo)[:, 0]
        heads(summary), heads.dropped_out(summary, network.masks)

    def apart() -> None:
        for _ in range(len(predictor.targets) * (heads.heads - 1 + len(network.masks))):
            backbone(photo)

    def thrice(work: Callable[[], object]) -> float:
        return min(seconds(work) for _ in range(3))

    with torch.inference_mode():
        times = [[thrice(lambda: backbone(photo)), thrice(shared)] for _ in range(int(rounds))]
        print(json.dumps([*zip(*times, strict=True), seconds(apart)]))


if __name__ == "__main__":
    {"train": train, "fundus": fundus}[sys.argv[1]](*sys.argv[2:])
