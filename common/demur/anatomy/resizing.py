"""The framings of a model that was trained elsewhere. They make its input as its own code does, and add nothing."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from demur.anatomy.regions import Framing, Region, describe, frame_size
from demur.imaging import Picture
from demur.imaging.geometry import Box


class _Borrowed:
    """What the two share.

    Args:
        size: rows and columns of the result.
        channels: 1 for grey, or 3 for RGB, which a grey picture is repeated into.
        checks: another bundle's framing, whose doubts about a region this one takes over.
    """

    def __init__(self, size: Sequence[int], channels: int, checks: Framing | None) -> None:
        self.rows, self.columns = frame_size(size)
        self.channels, self.checks = channels, checks
        self.settings: dict[str, Any] = {
            "size": list(size),
            "channels": channels,
            "checks": checks and describe(checks),
        }

    def judge(self, picture: Picture, region: Region) -> Region:
        judge = getattr(self.checks, "judge", None)
        return judge(picture, region) if judge else region

    def window(self, box: Box) -> Box:
        return box

    def _content(self, picture: Picture, box: Box) -> np.ndarray:
        """(channels, rows, columns) from 0 to 1, at the file's own grey levels. Edges are repeated outwards."""
        x1, y1, x2, y2 = (round(edge) for edge in box)
        pixels = np.atleast_3d(picture.pixels if self.channels == 3 else picture.grey)
        inside = pixels.take(range(y1, max(y2, y1 + 1)), 0, mode="clip").take(
            range(x1, max(x2, x1 + 1)), 1, mode="clip"
        )
        darkest, brightest = picture.levels
        planes = (darkest + (brightest - darkest) * inside.transpose(2, 0, 1)).astype(np.float32)
        return np.broadcast_to(planes, (self.channels, *planes.shape[1:]))


class ResizedFraming(_Borrowed):
    """Resize the box's content, in 8 bits, as torchvision's and timm's transforms do.

    Args:
        interpolation: Pillow's name for it, such as "bilinear" or "bicubic".
        crop: if given, the shorter side is scaled to ``size / crop``, and the middle is cut out. Otherwise the whole
            is squeezed into `size`.
        transposed: whether the model takes columns by rows, as one that was trained through MONAI's loader does.
    """

    def __init__(
        self,
        size: Sequence[int],
        channels: int,
        interpolation: str = "bilinear",
        crop: float | None = None,
        transposed: bool = False,
        checks: Framing | None = None,
    ) -> None:
        super().__init__(size, channels, checks)
        self.interpolation, self.crop, self.transposed = Image.Resampling[interpolation.upper()], crop, transposed
        self.settings |= {"interpolation": interpolation, "crop": crop, "transposed": transposed}

    def window(self, box: Box) -> Box:
        rows, columns = self._scaled(box.height, box.width)
        return box.scaled(self.columns / columns, self.rows / rows)

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        content = self._content(picture, box).transpose((0, 2, 1) if self.transposed else (0, 1, 2))
        rows, columns = self._scaled(*content.shape[1:])
        top, left = round((rows - self.rows) / 2), round((columns - self.columns) / 2)
        planes = [
            np.asarray(Image.fromarray(plane).resize((columns, rows), self.interpolation))
            for plane in np.rint(255 * content).astype(np.uint8, order="C")
        ]
        return np.divide(np.stack(planes)[:, top : top + self.rows, left : left + self.columns], 255, dtype=np.float32)

    def _scaled(self, rows: float, columns: float) -> tuple[int, int]:
        """The size before the middle is cut out."""
        if self.crop is None:
            return self.rows, self.columns
        least = int(self.rows / self.crop), int(self.columns / self.crop)
        scale = max(least[0] / rows, least[1] / columns)
        return max(int(rows * scale + 1e-9), least[0]), max(int(columns * scale + 1e-9), least[1])


class MonaiFraming(_Borrowed):
    """Put the box's content through a MONAI bundle's own transforms. Unlike every other framing, this needs torch.

    They get it as `LoadImage` gives a PNG: from 0 to 255, and with any channels last. The frame is in their range.

    Args:
        transforms: those that follow the loading, each on the key "image".
        transposed: whether the loader gives columns by rows, as MONAI's do unless they are told otherwise.
    """

    def __init__(
        self,
        size: Sequence[int],
        channels: int,
        transforms: Sequence[Callable[[Any], Any]],
        transposed: bool = True,
        checks: Framing | None = None,
    ) -> None:
        super().__init__(size, channels, checks)
        self.transforms, self.transposed = transforms, transposed
        self.settings |= {"transforms": [type(each).__name__ for each in transforms], "transposed": transposed}

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        from monai.data import MetaTensor

        values = 255 * self._content(picture, box).transpose((2, 1, 0) if self.transposed else (1, 2, 0))
        grey = self.channels == 1
        meta = {"original_channel_dim": float("nan") if grey else -1}
        item = {"image": MetaTensor(np.ascontiguousarray(values[..., 0] if grey else values), meta=meta)}
        for transform in self.transforms:
            item = transform(item)
        return np.asarray(item["image"], np.float32)
