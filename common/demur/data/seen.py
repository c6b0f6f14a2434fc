"""Know an image again, so that what trained a bundle never calibrates or scores it."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from demur.data.cases import Case, person_of
from demur.data.duplicates import find_near_duplicates
from demur.imaging import UnreadableImage, read_image
from demur.imaging.picture import SIGNATURE_PIXELS, signature
from demur.system.console import track
from demur.system.files import sha256
from demur.system.machine import prefetch

KEY_LENGTH = 12


def image_key(path: Path) -> str:
    """Enough of a file's hash to know it again, wherever it is and whatever it is called."""
    try:
        return sha256(path)[:KEY_LENGTH]
    except OSError:  # it will be refused, with the reason, when it is read
        return ""


def of_seen_patients(cases: Sequence[Case], keys: Collection[str]) -> list[bool]:
    """For each case, whether its patient has an image among these cases whose `image_key` is one of `keys`."""
    people = [person_of(case) for case in cases]
    seen = {person for person, case in zip(people, cases, strict=True) if image_key(case.path) in keys}
    return [person in seen for person in people]


def keys_of(cases: Iterable[Case]) -> list[str]:
    return sorted({image_key(path) for path in {case.path for case in cases}})


def apart_from(cases: Sequence[Case], test: Sequence[Case]) -> list[Case]:
    """The cases whose patient is no test patient, and has no copy of a test picture, not even a mirrored one."""
    if not test:
        return list(cases)
    both = [*test, *cases]
    people = [person_of(case) for case in both]
    signatures = np.array(list(track(prefetch(_signature_of, both), "Comparing with the test rows", len(both))))
    copies = {people[later] for first, later in find_near_duplicates(signatures) if first < len(test)}
    tested = copies.union(people[: len(test)])
    return [case for case, person in zip(cases, people[len(test) :], strict=True) if person not in tested]


def _signature_of(case: Case) -> np.ndarray:
    try:
        return signature(read_image(case.path).grey)
    except UnreadableImage:  # it will be refused, with the reason, when it is read
        return np.zeros(SIGNATURE_PIXELS**2, np.float16)
