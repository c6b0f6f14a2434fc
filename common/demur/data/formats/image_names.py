"""Find the image that a table or an annotation names, though the name may lack its ending or be another machine's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from demur.data.formats.columns import SPLIT_WORDS
from demur.imaging.reading import IMAGE_ENDINGS, find_images
from demur.system.errors import DemurError

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # which Label Studio puts before the name of an uploaded file
_LABEL_STUDIO_PATH = re.compile(r"(^|/)data/(upload/|local-files/?\?d=)")


def split_named_in(text: str) -> str:
    return next((SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", text.lower()) if word in SPLIT_WORDS), "")


def is_label_studio_path(name: str) -> bool:
    return bool(_LABEL_STUDIO_PATH.search(name))


def images_by_stem(images: Iterable[Path]) -> dict[str, list[Path]]:
    by_stem = defaultdict(list)
    for image in images:
        by_stem[image.stem].append(image)
    return dict(by_stem)


def nearest_images(file: Path, by_stem: Mapping[str, list[Path]]) -> list[Path]:
    """Of the images that are named as an annotation `file` is, those whose folders are most like its own."""
    namesakes = by_stem.get(file.stem) or by_stem.get(_UPLOAD_PREFIX.sub("", file.stem), [])
    likeness = {image: len(set(image.parent.parts) & set(file.parent.parts)) for image in namesakes}
    return [image for image, shared in likeness.items() if shared == max(likeness.values())]


class ImageNames:
    """The files that a table in `folder` names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path_of(self, name: str) -> Path:
        """A name without its ending is looked for in its folder, and if it has none, also in those below."""
        path = self.folder / _path(name)
        if not name or name.lower().endswith(IMAGE_ENDINGS) or path.is_file():
            return path
        namesakes = self._by_stem.get(path.name, [])
        beside = [image for image in namesakes if image.parent == path.parent]
        found = beside or (namesakes if path.parent == self.folder else [])
        if len(found) > 1:
            raise DemurError(f"{path} could be {found[0]} or {found[1]}; give each name its folder and its ending")
        return found[0] if found else path

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        return images_by_stem(find_images(self.folder)[0])


class ImageIndex:
    """The images of a data set, by their file names."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._by_name[_as_uploaded(image.name)].append(image)

    def find_all(self, names: Sequence[tuple[Path, str]]) -> list[Path]:
        """The image for each name, given with the file that holds it; if there is none, the path that was expected.

        An image whose path only resembles a name is not taken for it if another name leads there too: one of the
        two is then missing, and its boxes must not land on the other.
        """
        found = [self._find(file, name) for file, name in names]
        claims = Counter(image for image, _ in set(zip(found, (name for _, name in names), strict=True)))
        return [
            image
            if image and (claims[image] == 1 or _shared_ending(image, _path(name)) == len(_path(name).parts))
            else file.parent / _path(name)
            for image, (file, name) in zip(found, names, strict=True)
        ]

    def _find(self, file: Path, name: str) -> Path | None:
        """Of the images of that name, the one whose folders agree best with it."""
        literal = _path(name)
        if (file.parent / literal).is_file():
            return file.parent / literal
        decoded = _path(unquote(name.partition("?d=")[2] or name.partition("?")[0]))
        for path in (literal, decoded, decoded.parent / _UPLOAD_PREFIX.sub("", decoded.name)):
            if not (namesakes := self._by_name.get(_as_uploaded(path.name))):
                continue
            agreement = {image: _shared_ending(image, path) for image in namesakes}
            best = [image for image in namesakes if agreement[image] == max(agreement.values())]
            if len(best) > 1 and (split := split_named_in(file.stem)):
                best = [image for image in best if split_named_in(image.parent.name) == split]
            if len(best) != 1:
                raise DemurError(f"{file}: several images are called {path.name}; give each name its folder")
            return best[0]
        return None


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _as_uploaded(name: str) -> str:
    """A web server stores "Knee (2).PNG" as "Knee_2.PNG", and Windows takes any case for the same."""
    return re.sub(r"[^\w.-]", "", name.replace(" ", "_")).lower()


def _shared_ending(image: Path, path: PurePosixPath) -> int:
    """In how many of their last parts the two agree."""
    agree = [one == other for one, other in zip(reversed(image.parts), reversed(path.parts), strict=False)]
    return [*agree, False].index(False)
