"""What people call a target, its classes and the place of a finding."""

from demur.targets import Target

SIDES_ASSUMED = "sides assumed from their place on the film"
_SIDES = {"L": "left", "R": "right"}


def target_title(target: Target) -> str:
    """For instance "KL grade", "Fracture" or "AMD"."""
    if target.graded:
        return f"{sentence_case(_scale_name(target))} grade"
    return sentence_case(_without_article(target.disease) if target.binary else target.name)


def class_names(target: Target) -> list[str]:
    if target.names:
        return [sentence_case(name) for name in target.names]
    if target.binary:
        return ["Absent", "Present"]
    return [f"{'Grade' if target.graded else 'Class'} {number}" for number in range(target.classes)]


def result_names(target: Target) -> list[str]:
    """The classes in a results table. Its own names stay as they are spelt, so that they match a label table's."""
    return list(target.names) or class_names(target)


def place_name(side: str, part: str = "") -> str:
    """For instance "right knee", "right", "knee" or ""."""
    return f"{_SIDES.get(side, '')} {part}".strip()


def short_finding(target: Target, prediction: int, place: str) -> str:
    """For instance "right knee KL 3", or "glaucoma (left)"."""
    if target.graded:
        return f"{place} {_scale_name(target)} {target.names[prediction] if target.names else prediction}".strip()
    name = _without_article(target.disease) if target.binary else class_names(target)[prediction].lower()
    return f"{name} ({place})" if place else name


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def _scale_name(target: Target) -> str:
    return target.name.upper() if len(target.name) <= 3 else target.name


def _without_article(name: str) -> str:
    return name.removeprefix("a ").removeprefix("an ")
