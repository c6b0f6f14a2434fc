"""Cached frames or features with their labels and boxes, as torch data sets, and what training adds to their rows."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from demur.data.cache import FeatureCache, FrameCache
from demur.data.cases import Case, by_file, match_cases
from demur.imaging.geometry import Box, carry
from demur.system.console import track
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target

_SIDE_SIGNS = {"L": 1.0, "R": -1.0, "": 0.0}


class FrameDataset:
    """The labelled instances of some cases, for a torch data loader.

    An item has "image", "label" (T,) and "side". If a target has boxes, it also has "boxes" (M, 5), in pixels of the
    frame without its margin and with the target's number last, padded with -1 there; and "located" (T,), which says
    whether those boxes are all that the image has of each target. If the cases come from several sites, it has the
    number of its "site".

    Args:
        poor: keep the regions that the quality gate finds too poor to read. Whoever labelled them could read them.
    """

    def __init__(self, cases: Sequence[Case], targets: Sequence[Target], cache: FrameCache, poor: bool = False) -> None:
        self.targets = targets
        self.cache = cache
        self.items: list[tuple[Case, int]] = []
        self.doubted: list[str] = []
        for rows in by_file(cases):
            path = rows[0].path
            for instance, (case, region) in enumerate(
                match_cases(rows, cache.regions[path], cache.summaries[path].header.side)
            ):
                is_poor = not region.gradable and not region.empty
                if region.doubt and not (poor and is_poor):
                    self.doubted.append(f"{case.place}: {region.doubt}")
                elif case.labels:
                    self.items.append((case, instance))
        self.labels = np.array([[case.labels.get(t.name, UNKNOWN) for t in targets] for case, _ in self.items])
        self.patients = [case.person for case, _ in self.items]
        names = [case.extras.get("site", "") for case, _ in self.items]
        self.sites = np.unique(names, return_inverse=True)[1]
        self.most_boxes = max((sum(len(case.boxes_of(t)) for t in targets) for case, _ in self.items), default=0)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        case, instance = self.items[index]
        item = {
            "image": self.cache.frame(case.path, instance),
            "label": self.labels[index],
            "side": np.float32(_SIDE_SIGNS[case.side]),
        }
        if self.sites.any():
            item["site"] = self.sites[index]
        return item | self._boxes(index) if any(target.boxes for target in self.targets) else item

    @property
    def mostly_boxed(self) -> bool:
        """Whether, for every target, at least half of the ill images have a box."""
        boxed = np.array([[bool(case.boxes_of(target)) for target in self.targets] for case, _ in self.items])
        return bool(boxed.any() and (2 * boxed.sum(0) >= (self.labels > 0).sum(0)).all())

    def class_weights(self) -> list[list[float]]:
        """For each target, inverse class frequencies, whose mean over the rows is 1, padded with zeros."""
        counts = [
            np.bincount(c[c != UNKNOWN], minlength=t.classes) for c, t in zip(self.labels.T, self.targets, strict=True)
        ]
        most = max(map(len, counts))
        return [np.pad(each.sum() / len(each) / each.clip(1), (0, most - len(each))).tolist() for each in counts]

    def require_one_finding_each(self) -> bool:
        for (case, _), labels in zip(self.items, self.labels, strict=True):
            if (found := int((labels == 1).sum())) != 1:
                raise DemurError(f"{case.place} has {found} findings, but exclusive needs one each; set that to false")
        return True

    def _boxes(self, index: int) -> dict[str, np.ndarray]:
        (case, instance), framing = self.items[index], self.cache.framing
        placement = self.cache.summaries[case.path].placement
        found = [(*placement.to_picture(box), n) for n, t in enumerate(self.targets) for box in case.boxes_of(t)]
        boxes = np.array(found + [(0, 0, 1, 1, -1)] * (max(self.most_boxes, 1) - len(found)), np.float32)
        window = framing.window(self.cache.regions[case.path][instance].box)
        boxes[:, :4] = carry(boxes[:, :4], window, Box(0, 0, framing.columns, framing.rows))
        return {"boxes": boxes, "located": (self.labels[index] == 0) | np.isin(range(len(self.targets)), boxes[:, 4])}


if TYPE_CHECKING:
    from torch.utils.data import Sampler

_MEMBER_SHARE = 0.75
_POOLED_ROWS = 5.0


class FeatureDataset:
    """The features of a data set's instances, in memory: an item for each view of each.

    Args:
        views: augmented ones beside the plain one, drawn from each image's hash.
    """

    def __init__(self, dataset: FrameDataset, views: int = 0) -> None:
        cache = dataset.cache
        if not isinstance(cache, FeatureCache):
            raise TypeError("its data needs a FeatureCache")
        firsts = {case.path: int(cache.digests[case.path][:7], 16) + 1000 for case, _ in dataset.items}
        seeds = {path: [0, *range(first, first + views)] for path, first in firsts.items()}
        cache.compute(list(seeds.items()))
        features = np.empty((len(dataset), 1 + views, len(cache.encoder.columns)), np.float32)
        for row, (case, instance) in enumerate(track(dataset.items, "Loading features")):
            features[row] = cache.features(case.path, instance, seeds[case.path])
        self.targets = dataset.targets
        self.labels, self.sites = dataset.labels.repeat(1 + views, 0), dataset.sites.repeat(1 + views)
        self.patients = [patient for patient in dataset.patients for _ in range(1 + views)]
        self.arrays = {"image": features.reshape(-1, features.shape[2]), "label": self.labels}
        if self.sites.any():
            self.arrays["site"] = self.sites

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.arrays.items()}


class LabelledRows(Protocol):
    """A `FrameDataset` or a `FeatureDataset`. `labels` are (N, T), and `sites` (N,) are numbered from 0."""

    targets: Sequence[Target]
    labels: np.ndarray
    sites: np.ndarray
    patients: list[str]

    def __getitem__(self, index: int) -> dict[str, Any]: ...


class TrainingRows:
    """The items of `dataset`, with more in the truth about each.

    Args:
        offset_sites: add each row's "site_offset" (T, K), if there are several sites; see `site_offsets`.
        balance: how much more often rare labels are drawn; see `drawing_chances`.
        members: add "members", which says which heads learn from a row; see `members_taught`.
    """

    def __init__(
        self, dataset: LabelledRows, offset_sites: bool = True, balance: float = 0.0, members: int = 0, seed: int = 0
    ) -> None:
        self.dataset = dataset
        self.balance = balance
        self.chances = drawing_chances(dataset.labels, dataset.sites, balance)
        self.added: dict[str, np.ndarray] = {}
        if offset_sites and dataset.sites.any():
            classes = max(target.classes for target in dataset.targets)
            offsets = site_offsets(dataset.labels, dataset.sites, classes, self.chances)
            self.added["site_offset"] = offsets[dataset.sites]
        if members:
            self.added["members"] = members_taught(dataset.patients, members, seed)

    def __len__(self) -> int:
        return len(self.chances)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.dataset[index] | {name: values[index] for name, values in self.added.items()}

    def sampler(self) -> "Sampler[int]":
        """An epoch: every row once, or with `balance`, as many rows drawn by their chances."""
        from torch.utils.data import RandomSampler, WeightedRandomSampler  # an exported bundle imports this package

        return WeightedRandomSampler(self.chances.tolist(), len(self)) if self.balance else RandomSampler(self)


def drawing_chances(labels: np.ndarray, sites: np.ndarray, balance: float) -> np.ndarray:
    """For each row, the rarity of its rarest label at its site, to the power of `balance`. Their mean is 1.

    With 0 all rows are alike. With 1, a site's ill rows are together drawn as often as its healthy ones.
    """
    rarity = np.ones(len(labels))
    for site in np.unique(sites):
        for column in labels.T:
            rows = (sites == site) & (column != UNKNOWN)
            rarity[rows] = np.maximum(rarity[rows], rows.sum() / np.bincount(column[rows])[column[rows]])
    return rarity**balance / np.mean(rarity**balance)


def site_offsets(labels: np.ndarray, sites: np.ndarray, classes: int, chances: np.ndarray) -> np.ndarray:
    """(sites, T, K): the logarithm of each class's share of a site's draws, over its share of all draws.

    The loss adds this to the logits (Menon and others, arXiv:2007.07314). It already says how common a class is at
    the site, so the network gains nothing by recognising the site's equipment. Prediction adds no offset.

    Each site also counts a few rows of the pooled shares. That keeps the offset finite for a class that it lacks,
    and zero for a target that it does not label.
    """
    drawn = (labels[..., None] == np.arange(classes)) * chances[:, None, None]
    counts = np.stack([drawn[sites == site].sum(0) for site in range(sites.max() + 1)])
    pooled = _shares(counts.sum(0) + 1e-6)
    return np.log(_shares(counts + _POOLED_ROWS * pooled) / pooled).astype(np.float32)


def members_taught(patients: Sequence[str], members: int, seed: int) -> np.ndarray:
    """(N, 1 + members): the first head learns from every row, and each other from its own three patients in four."""
    digests = (hashlib.sha256(patient.encode()).digest() for patient in patients)
    draws = [np.random.default_rng([seed, *digest[:8]]).random(members) for digest in digests]
    return np.array([[True, *(draw < _MEMBER_SHARE)] for draw in draws], np.float32)


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(-1, keepdims=True)
