"""What a bundle predicts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from demur.system.errors import DemurError

UNKNOWN = -1
"""Stands for a missing label in arrays of class numbers."""


@dataclass(frozen=True)
class Target:
    """One column of the label table.

    Args:
        name: the column's name.
        classes: labels run from 0 to ``classes - 1``.
        ill_from: the first class that counts as disease. With more than two classes, giving it says that they
            are ordered grades; without it they are unordered kinds.
        condition: what reports call the disease.
        boxes: "own" for a finding that boxes of its name locate, and that results have boxes for; "any" for a
            target that every box counts towards and teaches; "" for one without boxes.
        names: of the classes, for label tables, folders and whatever a person reads. Results have the numbers too.
        shown_score: the least score of a box that is shown, and that counts for its precision and recall.
        in_clear: whether a clear study must be free of it. A finding of it is reported either way.
        grade_column, from_grade, grades: where a table has no label for it, a column of that many grades to take one
            from. It is ill from `from_grade` on. If that column is another target of the bundle, this one *follows*
            it: its probability is the sum of those grades', so that the two cannot contradict each other.
        urgent_from: for grades, the first that cannot wait. Studies are then also ranked by their grade.
        title: what a person calls the question, if that is not plain from its name or its condition.
        advice: a sentence on what to do about a finding of it.
    """

    name: str
    classes: int = 2
    ill_from: int | None = None
    condition: str = "disease"
    boxes: str = ""
    names: Sequence[str] = ()
    shown_score: float = 0.6  # from here, half of the shipped bone_findings' boxes were right on validation
    in_clear: bool = True
    grade_column: str = ""
    from_grade: int = 1
    grades: int = 5
    urgent_from: int | None = None
    title: str = ""
    advice: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(map(str, self.names)))
        if self.names and not len({name.lower() for name in self.names}) == len(self.names) == self.classes:
            raise DemurError(f"{self.name}: names must be a list of {self.classes} different words, one for each class")
        if self.binary and self.ill_from is None:
            object.__setattr__(self, "ill_from", 1)
        if self.ill_from is not None and not 0 < self.ill_from < self.classes:
            raise DemurError(f"{self.name}: ill_from is {self.ill_from}, but must be from 1 to {self.classes - 1}")
        if self.boxes not in ("", "own", "any") or (self.boxes and not self.binary):
            raise DemurError(f'{self.name}: boxes is "{self.boxes}", but must be empty, or for two classes own or any')

    def class_called(self, name: str) -> int | None:
        return next((number for number, own in enumerate(self.names) if own.lower() == name.lower()), None)

    def is_shown_by(self, box_label: str) -> bool:
        return self.boxes == "any" or (self.boxes == "own" and box_label == self.name)

    @property
    def disease(self) -> str:
        """What a person calls it: its `condition`, or else its name, unless that is a table's mere "label"."""
        return self.name if self.condition == "disease" and self.name != "label" else self.condition

    @property
    def binary(self) -> bool:
        return self.classes == 2

    @property
    def graded(self) -> bool:
        return self.classes > 2 and self.ill_from is not None


def grade_behind(target: Target, targets: Sequence[Target]) -> int | None:
    """The position of the target that this one follows, if it follows any."""
    return next((position for position, each in enumerate(targets) if each.name == target.grade_column), None)


def contradiction(labels: Mapping[str, int], targets: Sequence[Target]) -> str:
    """Why no one grade could give these labels, or ""."""
    for column in {target.grade_column for target in targets} - {""}:
        given = [target for target in targets if target.grade_column == column and target.name in labels]
        least = max((target.from_grade for target in given if labels[target.name]), default=0)
        below = min((target.from_grade for target in given if not labels[target.name]), default=math.inf)
        if not least <= labels.get(column, least) < below:
            names = [name for name in (column, *(target.name for target in given)) if name in labels]
            return " and ".join(f"{name} is {labels[name]}" for name in names) + ", which cannot all be true"
    return ""


def targets_of(entries: Sequence[Mapping[str, Any]]) -> list[Target]:
    """The targets of a config's entry of that name."""
    try:
        return [Target(**{key: value for key, value in each.items() if not key.startswith("_")}) for each in entries]
    except (TypeError, AttributeError) as error:
        raise DemurError(
            f"targets must be a list of entries with the arguments of demur.targets.Target: {error}"
        ) from None
