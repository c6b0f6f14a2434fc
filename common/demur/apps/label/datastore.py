"""The studies and their labels, as MONAI Label's `Datastore`."""

import io
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
from monailabel.interfaces.datastore import Datastore, DefaultLabelTag

from demur.apps.label.labels import Entry, Label, LabelStore
from demur.apps.label.studies import Studies, UnknownImage
from demur.apps.label.suggestions import Suggester
from demur.data.cases import SWAPPED, Case, LabelledBox
from demur.data.splits import write_label_table
from demur.imaging.geometry import Box
from demur.system.errors import DemurError
from demur.system.files import write_bytes, write_table

TABLES = ("labels.csv", "labels.boxes.csv", "ungradable.csv")


def labelled_cases(studies: Studies, store: LabelStore) -> list[Case]:
    """A case for each side that has an answer.

    A patient who was only ever labelled blind is held out: every third for `val`, the others for `calibration`.
    Everyone else may have been picked for being doubtful, or labelled under the model's influence, and trains.
    """
    entries = [entry for image in studies.images if (entry := store.entries.get(image))]
    influenced = {studies.lot(entry.image) for entry in entries if entry.suggested_by is not None}
    splits: dict[float, str] = dict.fromkeys(influenced, "train")
    cases = []
    for entry in entries:
        assert entry.label is not None
        rows, lot = studies.rows(entry.image), studies.lot(entry.image)
        boxes = tuple(LabelledBox(box.label, Box(box.x1, box.y1, box.x2, box.y2)) for box in entry.label.boxes)
        for part in entry.label.sides:
            if part.labels:
                split = splits.setdefault(lot, "val" if (len(splits) - len(influenced)) % 3 == 1 else "calibration")
                row = next((row for row in rows if row.side == part.side), rows[0])
                extras = {**row.extras, "annotator": entry.label.annotator} | (
                    {SWAPPED: "1"} if entry.label.swapped else {}
                )
                cases.append(replace(row, labels=part.labels, side=part.side, split=split, boxes=boxes, extras=extras))
    return cases


def write_tables(studies: Studies, store: LabelStore, folder: Path) -> None:
    """Bring the `TABLES` in `folder` up to date. One with no rows does not exist."""
    cases = labelled_cases(studies, store)
    ungradable = [
        {"image": image, "side": part.side, "annotator": entry.label.annotator}
        for image, entry in store.entries.items()
        if entry.label
        for part in entry.label.sides
        if part.ungradable
    ]
    if cases:
        write_label_table(cases, folder / TABLES[0])
    if ungradable:
        write_table(folder / TABLES[2], pd.DataFrame(ungradable))
    for name, rows in zip(TABLES, (cases, cases, ungradable), strict=True):
        if not rows:
            (folder / name).unlink(missing_ok=True)


_FINAL = DefaultLabelTag.FINAL.value


class StudiesDatastore(Datastore):
    """The stock datastore names an image by its stem, so two can collide, and writes labels over each other.

    Here an image has at most one label, whose id is the image's and whose tag is "final". Images are never changed.
    """

    def __init__(self, store: LabelStore, suggester: Suggester, folder: Path) -> None:
        self.store, self.suggester, self.folder = store, suggester, folder
        self.studies = suggester.studies
        self.targets = suggester.rounds.base.trainable_targets

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: dict[str, Any]) -> str:
        if label_tag != _FINAL:
            raise DemurError(f'the tag is "{label_tag}", but only "{_FINAL}" labels are kept')
        replaces = label_info.get("replaces") if isinstance(label_info, dict) else None
        if replaces is not None and not isinstance(replaces, int):
            raise DemurError("replaces must be the revision that /datastore/image/info gave")
        label, layout = Label.parse(Path(label_filename).read_bytes()), self.suggester.layout(image_id)
        label.check(self.targets, list(layout.sides), layout.width, layout.height)
        if label.swapped and not layout.assumed:
            raise DemurError("the sides of this image were not assumed, so they cannot be swapped")
        if layout.fault and not label.sides[0].ungradable:
            raise DemurError(f"{layout.fault}. It can only be marked as ungradable")
        model = None if self.studies.is_blind(image_id) else self.suggester.rounds.current().name
        self._add(Entry(image=image_id, label=label, suggested_by=model), replaces)
        return image_id

    def remove_label(self, label_id: str, label_tag: str, replaces: int | None = None) -> None:
        self._add(Entry(image=self._entry(label_id, label_tag).image, label=None), replaces)

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        return str(self.store.files[self._entry(label_id, label_tag).image])

    def get_label(self, label_id: str, label_tag: str, params: Any = None) -> io.BytesIO:
        return io.BytesIO(Path(self.get_label_uri(label_id, label_tag)).read_bytes())

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        return self._entry(label_id, label_tag).model_dump(mode="json")

    def get_labels_by_image_id(self, image_id: str) -> dict[str, str]:
        return {_FINAL: image_id} if image_id in self.store.entries else {}

    def get_label_by_image_id(self, image_id: str, tag: str) -> str:
        return self.get_labels_by_image_id(image_id).get(tag, "")

    def get_image_uri(self, image_id: str) -> str:
        return str(self.studies.path(image_id))

    def get_image(self, image_id: str, params: Any = None) -> io.BytesIO:
        return io.BytesIO(self.studies.path(image_id).read_bytes())

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        layout = self.suggester.layout(image_id)
        with self.store.lock:
            entry, revision = self.store.entries.get(image_id), self.store.revision(image_id)
        return {
            "blind": self.studies.is_blind(image_id),
            "width": layout.width,
            "height": layout.height,
            "sides": [
                {"side": side, "box": box and list(map(float, box)), "assumed": layout.assumed}
                for side, box in layout.sides.items()
            ],
            "fault": layout.fault,
            "label": entry and entry.label and entry.label.model_dump(),
            "saved_at": entry and entry.saved_at.isoformat(),
            "revision": revision,
        }

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        """MONAI Label notes here who was given an image, which the worklist already knows."""
        if set(info) != {"strategy"}:
            self._read_only()

    def list_images(self) -> list[str]:
        return sorted(self.studies.images)

    def get_labeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return [image for image in self.list_images() if image in self.store.entries]

    def get_unlabeled_images(self, label_tag: str | None = None, labels: list[str] | None = None) -> list[str]:
        return [image for image in self.list_images() if image not in self.store.entries]

    def datalist(self) -> list[dict[str, Any]]:
        return [
            {"image": self.get_image_uri(image), "label": self.get_label_uri(image, _FINAL)}
            for image in self.get_labeled_images()
        ]

    def get_dataset_archive(self, limit_cases: int | None) -> str:
        """The tables, without the images."""
        if not self.store.entries:
            raise DemurError("there are no labels yet")
        self.refresh()
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in filter(Path.is_file, (self.folder / name for name in TABLES)):
                archive.write(path, path.name)
        write_bytes(path := self.folder / "cache" / "tables.zip", content.getbuffer())
        return str(path)

    def refresh(self) -> None:
        write_tables(self.studies, self.store, self.folder)

    def status(self) -> dict[str, Any]:
        done = [entry for entry in self.store.entries.values() if entry.image in self.studies]
        blind = sum(entry.suggested_by is None for entry in done)
        return {"total": len(self.studies.images), "completed": len(done), "completed_blind": blind}

    def json(self) -> dict[str, Any]:
        objects = {image: {"labels": self.get_labels_by_image_id(image)} for image in self.list_images()}
        return {"name": self.name(), "description": self.description(), "objects": objects}

    def name(self) -> str:
        return self.studies.folder.name

    def description(self) -> str:
        return "Images to label"

    def _add(self, entry: Entry, replaces: int | None) -> None:
        with self.store.lock:
            self.store.add(entry, replaces)
            self.refresh()

    def _entry(self, image: str, tag: str) -> Entry:
        if tag != _FINAL or image not in self.store.entries:
            raise UnknownImage(f'{image} has no label with the tag "{tag}"')
        return self.store.entries[image]

    def _read_only(self, *arguments: object) -> NoReturn:
        raise DemurError("this server changes only labels; to add images, put them in the folder and start it again")

    add_image = remove_image = set_name = set_description = update_label_info = _read_only
