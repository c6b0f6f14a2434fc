"""What training adds to a data set's rows: how often each is drawn, its site's offset, and which heads it teaches."""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from demur.targets import UNKNOWN, Target

if TYPE_CHECKING:
    from torch.utils.data import Sampler

_MEMBER_SHARE = 0.75
_POOLED_ROWS = 5.0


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
