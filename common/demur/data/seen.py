"""Know a picture again, also after scaling, recompression, inversion or mirroring.

That keeps copies in one split, and keeps what trained a bundle from calibrating or scoring it.
"""

import base64
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from math import isqrt
from pathlib import Path

import numpy as np
import scipy

from demur.data.cases import Case, person_of, unpadded
from demur.imaging import UnreadableImage, read_image
from demur.imaging.picture import SIGNATURE_PIXELS, signature
from demur.system.console import track
from demur.system.files import sha256
from demur.system.machine import prefetch

KEY_LENGTH = 12
_LEAST_CORRELATION = 0.97  # a patient's two eyes, of which one is mirrored, reach 0.94, and two knees 0.80
_BLOCK = 1024
_FREQUENCIES = slice(4, 20)  # of the signature's cosine transform: 16 by 16, with a bit for each
_MOST_BITS_APART = 32  # of those 256, in a copy; other radiographs and photographs differ in about 50 or more

Pairs = list[tuple[int, int]]


def key_of(digest: str, signature: np.ndarray) -> str:
    """What a calibration keeps of an image: the start of its file's SHA-256, and a perceptual hash of its picture.

    The hash is the signs of the signature's cosine transform. A key that ends before it knows only the very file.
    """
    if not signature.any():  # blank or unreadable
        return digest[:KEY_LENGTH]
    waves = scipy.fft.dctn(signature.reshape(SIGNATURE_PIXELS, -1).astype(np.float32))[_FREQUENCIES, _FREQUENCIES]
    return digest[:KEY_LENGTH] + base64.b64encode(np.packbits(waves > 0).tobytes()).decode()


def image_keys(cases: Iterable[Case]) -> list[str]:
    """The key of each case's file, wherever that is and whatever it is called."""
    return [key_of(*facts) for facts in _digests_and_signatures(list(cases))]


def keys_of(cases: Iterable[Case]) -> list[str]:
    return sorted(set(image_keys(cases)))


def among(keys: Sequence[str], seen: Collection[str]) -> list[bool]:
    """For each key, whether `seen` has one of the same file or of a copy of its picture."""
    files = {key[:KEY_LENGTH] for key in seen if key}
    known = _signs([key for key in seen if key[KEY_LENGTH:]]).T
    # Mirroring an axis changes the sign of every odd wave along it, and inverting changes every sign.
    odd = (-1.0) ** np.arange(_FREQUENCIES.start, _FREQUENCIES.stop)
    mirrorings = np.array(
        [np.outer(down, across).ravel() for down in (odd, odd**2) for across in (odd, odd**2)], np.float32
    )

    def is_copy(key: str) -> bool:
        agreement = np.abs((_signs([key]) * mirrorings) @ known).max(initial=0)
        return bool((len(known) - agreement) / 2 <= _MOST_BITS_APART)

    return [key[:KEY_LENGTH] in files or (len(key) > KEY_LENGTH and is_copy(key)) for key in keys]


def same_pictures(keys: Sequence[str], others: Sequence[str]) -> list[list[int]]:
    """For each key, the places in `others` of the same file; or if there is none, of its picture's nearest copies."""
    files: dict[str, list[int]] = {}
    for place, key in enumerate(others):
        files.setdefault(key[:KEY_LENGTH], []).append(place)
    hashed = np.flatnonzero([len(key) > KEY_LENGTH for key in others])
    known = _signs([key for key in others if len(key) > KEY_LENGTH])

    def copies(key: str) -> list[int]:
        if len(key) <= KEY_LENGTH or not len(hashed):
            return []
        apart = (known.shape[1] - known @ _signs([key])[0]) / 2
        return hashed[apart <= min(apart.min(), _MOST_BITS_APART)].tolist()

    return [(key and files.get(key[:KEY_LENGTH])) or copies(key) for key in keys]


def recognised(images: Sequence[tuple[str, np.ndarray]], seen: Collection[str]) -> list[bool]:
    """As `among`, for the digests and signatures of all of a table's images.

    A hash now and then takes another patient's picture for a copy. Where the file that was seen is in the table too,
    the two pictures themselves are compared, as they were when the table was split.
    """
    keys = [key_of(*image) for image in images]
    files, present = {key[:KEY_LENGTH] for key in seen}, {key[:KEY_LENGTH] for key in keys}
    originals = np.array([each for digest, each in images if digest[:KEY_LENGTH] in files], np.float32)
    by_hash = among(keys, seen), among(keys, [key for key in seen if key[:KEY_LENGTH] not in present])

    def is_copy(signature: np.ndarray) -> bool:
        thumbnail = signature.astype(np.float32).reshape(SIGNATURE_PIXELS, -1)
        views = np.reshape([thumbnail, thumbnail[::-1], thumbnail[:, ::-1]], (3, -1))
        return bool((np.abs(originals @ views.T) > _LEAST_CORRELATION).any())

    return [
        alike and (digest[:KEY_LENGTH] in files or like_an_absent_one or is_copy(signature))
        for (digest, signature), alike, like_an_absent_one in zip(images, *by_hash, strict=True)
    ]


def were_seen(cases: Sequence[Case], seen: Collection[str]) -> list[bool]:
    """For each of a table's cases, whether its image is `recognised`."""
    return recognised(_digests_and_signatures(cases), seen)


def of_seen_patients(cases: Sequence[Case], keys: Collection[str]) -> list[bool]:
    """For each case, whether its patient has an image among these cases that was seen."""
    people = [unpadded(person_of(case)) for case in cases]
    seen = set(compress(people, were_seen(cases, keys)))
    return [person in seen for person in people]


def apart_from(cases: Sequence[Case], test: Sequence[Case]) -> list[Case]:
    """The cases whose patient is no test patient, and has no copy of a test picture, not even a mirrored one."""
    if not test:
        return list(cases)
    both = [*test, *cases]
    people = [unpadded(person_of(case)) for case in both]
    signatures = np.array([signature for _, signature in _digests_and_signatures(both)])
    copies = {people[later] for first, later in find_near_duplicates(signatures) if first < len(test)}
    tested = copies.union(people[: len(test)])
    return [case for case, person in zip(cases, people[len(test) :], strict=True) if person not in tested]


def _signs(keys: Sequence[str]) -> np.ndarray:
    """The perceptual hashes of some keys, (N, 256) of -1 and 1."""
    packed = np.frombuffer(b"".join(base64.b64decode(key[KEY_LENGTH:]) for key in keys), np.uint8)
    return np.unpackbits(packed).reshape(-1, 256).astype(np.float32) * 2 - 1


def _digests_and_signatures(cases: Sequence[Case]) -> list[tuple[str, np.ndarray]]:
    return list(track(prefetch(_digest_and_signature, [case.path for case in cases]), "Comparing images", len(cases)))


def _digest_and_signature(path: Path) -> tuple[str, np.ndarray]:
    """A file that cannot be read has no signature. It is refused, with the reason, when its answer is asked for."""
    digest = ""
    with suppress(OSError, UnreadableImage):
        digest = sha256(path)
        return digest, _signature(path, digest)
    return digest, np.zeros(SIGNATURE_PIXELS**2, np.float16)


@lru_cache(maxsize=20_000)
def _signature(path: Path, _digest: str) -> np.ndarray:
    """A job asks several times, and decoding is slow. The digest tells a file that has changed since."""
    return signature(read_image(path).grey)


def find_near_duplicates(signatures: np.ndarray) -> Pairs:
    """Pairs of rows of `signatures` (N, D) that show the same picture, mirrored or not, as (earlier, later)."""
    return [*find_unmirrored_copies(signatures), *find_mirrored_copies(signatures)]


def find_unmirrored_copies(signatures: np.ndarray) -> Pairs:
    """Each row that repeats an earlier one, with the first that it repeats."""
    vectors = signatures.astype(np.float32)
    return _matches(vectors, vectors)


def find_mirrored_copies(signatures: np.ndarray) -> Pairs:
    """The same for rows that repeat an earlier one with left and right, or top and bottom, exchanged."""
    vectors = signatures.astype(np.float32)
    side = isqrt(vectors.shape[1])
    thumbnails = vectors.reshape(len(vectors), side, side)
    mirrored = (np.flip(thumbnails, axis).reshape(vectors.shape) for axis in (2, 1))
    return list(dict.fromkeys(pair for flipped in mirrored for pair in _matches(vectors, flipped)))


def _matches(earlier: np.ndarray, later: np.ndarray) -> Pairs:
    pairs = []
    for start in range(0, len(later), _BLOCK):
        correlation = later[start : start + _BLOCK] @ earlier[: start + _BLOCK].T
        alike = np.tril(np.abs(correlation) > _LEAST_CORRELATION, start - 1)
        pairs += [(int(alike[row].argmax()), start + int(row)) for row in np.flatnonzero(alike.any(1))]
    return pairs
