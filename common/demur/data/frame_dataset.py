"""Cached frames with their labels and boxes, as a torch data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from demur.data.cache import FrameCache
from demur.data.cases import Case, by_file
from demur.data.matching import match_cases
from demur.imaging.geometry import Box, carry
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target

_SIDE_SIGNS = {"L": 1.0, "R": -1.0, "": 0.0}


class FrameDataset:
    """The labelled instances of some cases, for a torch data loader.

    An item has "image", "label" (T,) and "side". If a target has boxes, it also has "boxes" (M, 5), in pixels of the
    frame without its margin and with the target's number last, padded with -1 there; and "located" (T,), which says
    whether those boxes are all that the image has of each target. If the cases come from several sites, it has the
    number of its "site".
    """

    def __init__(self, cases: Sequence[Case], targets: Sequence[Target], cache: FrameCache) -> None:
        self.targets = targets
        self.cache = cache
        self.items: list[tuple[Case, int]] = []
        self.doubted: list[str] = []
        for rows in by_file(cases):
            path = rows[0].path
            for instance, (case, region) in enumerate(
                match_cases(rows, cache.regions[path], cache.summaries[path].header.side)
            ):
                if region.doubt:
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
        """For each target, inverse class frequencies, whose mean over the rows is 1."""
        counts = [
            np.bincount(c[c != UNKNOWN], minlength=t.classes) for c, t in zip(self.labels.T, self.targets, strict=True)
        ]
        return [(each.sum() / len(each) / each.clip(1)).tolist() for each in counts]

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
