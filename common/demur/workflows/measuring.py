"""`demur train-measurer`: teach the network behind a bundle's measurements or marks, from a table of outlines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.metrics import compute_dice
from torch import Tensor

from demur.anatomy.evidence import Example, Measurer, Recipe, probabilities
from demur.anatomy.regions import find_regions
from demur.bundle.folder import Bundle
from demur.data.formats.outlines import OutlinedImage, read_outline_table
from demur.engines import Augmentation, WarmCosine, place_network
from demur.imaging import read_image
from demur.inference.graphs import write_graph, write_manifest
from demur.inference.loading import Loader
from demur.inference.runtimes import GraphNetwork, TorchRuntime
from demur.losses.outlines import outline_loss
from demur.networks import Segmenter, choose_device
from demur.networks.weights import save_weights
from demur.results.folder import Out, OutputFolder
from demur.system.console import count, progress, say, track, warn
from demur.system.errors import DemurError
from demur.tracking.runs import Tracker

_BATCH = 16
_LEARNING_RATE = 3e-3
_ON_A_STRUCTURE = 0.65  # the share of the crops that are aimed at one
_MARGIN = 16  # around a crop, for augmentation to move into


@dataclass(frozen=True)
class _Packed:
    """An `Example` in bytes: its frame and its masks as one array, and a flag for each mask that is known."""

    layers: np.ndarray
    known: list[bool]
    ratio: float
    weight: float

    @classmethod
    def of(cls, example: Example, structures: Sequence[str]) -> "_Packed":
        masks = [example.masks.get(name, np.zeros(example.frame.shape[1:])) for name in structures]
        layers = (255 * np.concatenate([example.frame, masks]).clip(0, 1)).round().astype(np.uint8)
        return cls(layers, [name in example.masks for name in structures], example.ratio, example.weight)


def train_measurer(
    bundle: Bundle, name: str, table: Path, out: Out, steps: int | None = None, seed: int = 0, device: str = "auto"
) -> Path:
    """Write a copy of `bundle` in which the measurer `name` has a new network. The table's val rows are scored."""
    loader = Loader(bundle, bundle.manifest)
    measurers = {each.name: each for each in loader.measurers()}
    if name not in measurers:
        raise DemurError(f'{bundle.as_typed} has no measurer "{name}"; it has {", ".join(measurers) or "none"}')
    measurer, recipe = measurers[name], measurers[name].recipe
    rows = read_outline_table(table, recipe.structures, recipe.ratio)
    with OutputFolder.empty(out, name, "the new bundle") as folder, folder.whole() as partial:
        training = _examples([row for row in rows if row.split == "train"], measurer, loader)
        if not training:
            raise DemurError(f"{table} has no train row with a mask of {' or '.join(recipe.structures)}; add some")
        network = _train(training, recipe, steps or recipe.steps, seed, choose_device(device))

        copy, weights = bundle.copy_to(partial), partial / "weights.pt"
        save_weights(weights, network, float16=True)
        graph, (channels, rows_of_frame, _) = copy.models / f"{name}.onnx", _frame_shape(training[0], recipe)
        shapes = (channels, rows_of_frame, 128), (channels, 96, 160)
        write_graph(TorchRuntime(network, weights, "cpu"), graph, *shapes)
        weights.unlink()
        write_manifest(copy)
        dice = _dice(_examples([row for row in rows if row.split == "val"], measurer, loader), recipe, graph)

    tracker = Tracker(bundle.name, folder.path.resolve().name)
    tracker.log_settings({"measurer": name, "steps": steps or recipe.steps, "seed": seed, **recipe.network}, {})
    tracker.log_metrics({f"val_dice_{structure}": value for structure, value in dice.items()})
    tracker.end()
    for structure, value in dice.items():
        say(f"{structure}: Dice {value:.3f} on the val rows")
    if measurer.can_doubt:
        say(f"This network can refer an image, so calibrate again: demur calibrate {folder.path} --data DATA --out NEW")
    return folder.path


def _examples(rows: Sequence[OutlinedImage], measurer: Measurer, loader: Loader) -> list[_Packed]:
    locator, framing, examples, left_out = loader.locator(), loader.framing(), [], []
    for row in track(rows, "Framing"):
        picture = read_image(row.path)
        regions = [region for region in find_regions(picture, locator, framing) if not region.empty]
        regions = [region for region in regions if region.side == row.side] if len(regions) > 1 else regions
        if len(regions) != 1:
            left_out.append(row.path)
            continue
        region = replace(regions[0], side=row.side or picture.header.side, side_assumed=False)
        own = measurer.examples(picture, region, row.masks_on(picture), row.ratio)
        examples += [_Packed.of(example, measurer.recipe.structures) for example in own]
    if left_out:
        warn(
            f"left out {count(len(left_out), 'image')} that shows nothing to measure, or two joints with no side; the "
            f"first is {left_out[0]}"
        )
    return examples


def _train(examples: Sequence[_Packed], recipe: Recipe, steps: int, seed: int, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(seed)
    network = place_network(Segmenter(len(recipe.structures), **recipe.network), device)
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=0.02, fused=True)
    schedule, augment = WarmCosine(optimizer, steps, warmup=0.05), Augmentation(**recipe.augmentation)

    def step(_: Engine, batch: Sequence[Tensor]) -> float:
        layers, known, ratio = (each.to(device) for each in batch)
        frames, masks = (layers / 255).split([recipe.network["channels"], len(recipe.structures)], 1)
        images, truth = augment(frames, _MARGIN if recipe.crop else 0, {"masks": masks})
        loss = outline_loss(network(images), truth["masks"], known, ratio)
        if not loss.isfinite():
            raise DemurError(f"the loss became {loss.item()} in step {trainer.state.iteration}; try another --seed")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0)
        optimizer.step()
        schedule.step()
        return loss.item()

    trainer = Engine(step)
    with progress("Training", steps) as advance:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: advance(f"loss {trainer.state.output:.3f}"))
        trainer.run(_batches(examples, recipe, np.random.default_rng(seed)), epoch_length=steps)
    return network.cpu()


def _batches(examples: Sequence[_Packed], recipe: Recipe, rng: np.random.Generator) -> Iterator[list[Tensor]]:
    chances = np.array([example.weight for example in examples])
    while True:
        drawn = [examples[index] for index in rng.choice(len(examples), _BATCH, p=chances / chances.sum())]
        layers = [_crop(each.layers, recipe, rng) if recipe.crop else each.layers for each in drawn]
        flags = [each.known for each in drawn], [each.ratio for each in drawn]
        yield [torch.from_numpy(np.stack(layers)), *(torch.tensor(each, dtype=torch.float32) for each in flags)]


def _crop(layers: np.ndarray, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """A square that mostly lies near a pixel of some structure, and otherwise anywhere."""
    side, mask = recipe.crop + 2 * _MARGIN, layers[-1 - rng.integers(len(recipe.structures))]
    last = np.array(mask.shape) - side
    corner = rng.integers(last + 1)
    if rng.random() < _ON_A_STRUCTURE and len(pixels := np.argwhere(mask > 127)):
        corner = (rng.choice(pixels) - side // 2 + rng.integers(-side // 4, side // 4, 2)).clip(0, last)
    return layers[:, corner[0] : corner[0] + side, corner[1] : corner[1] + side]


def _frame_shape(example: _Packed, recipe: Recipe) -> tuple[int, ...]:
    return (recipe.network["channels"], *example.layers.shape[1:])


def _dice(examples: Sequence[_Packed], recipe: Recipe, graph: Path) -> dict[str, float]:
    """The mean overlap of each structure with its mask, over the examples that show it."""
    network, channels, scores = GraphNetwork(graph), recipe.network["channels"], []
    for example in examples:
        found = probabilities(network, example.layers[:channels] / 255) > 0.5
        dice = compute_dice(torch.from_numpy(found)[None], torch.from_numpy(example.layers[channels:] > 127)[None])[0]
        scores.append(torch.where(torch.tensor(example.known), dice, torch.nan))
    means = torch.stack(scores).nanmean(0).tolist() if scores else []
    return {name: mean for name, mean in zip(recipe.structures, means, strict=False) if np.isfinite(mean)}
