import json

import numpy as np
import pytest
from PIL import Image

from demur.bundle.folder import Bundle
from demur.data.audit import audit
from demur.data.sources import load_inputs, load_labelled
from demur.data.splits import write_label_table
from demur.system.errors import DemurError
from samples import save_png

FINDINGS, ABNORMAL = (Bundle.find(name).trainable_targets for name in ("bone_findings", "bone_abnormality"))
BOXES = {"a": [("fracture", (10, 20, 30, 60)), ("implant", (50, 8, 70, 32))], "b": []}


def picture(path, seed=0):
    return save_png(path, np.random.default_rng(seed).integers(0, 255, (80, 100), np.uint8))


def as_table(folder):
    (folder / "labels.csv").write_text("image\na.png\nb.png\n")
    (folder / "boxes.csv").write_text(
        "File;Label;x1;y1;x2;y2\na.png;Fracture;30;60;10;20\na.png;implant;50,0;8;70;32\n"
    )


def as_labelme(folder, scale=(1, 1)):
    shapes = [
        {"label": "Fracture", "shape_type": "rectangle", "points": [[30, 20], [10, 60]]},
        {"label": "implant", "shape_type": "polygon", "points": [[50, 10], [60, 8], [70, 20], [55, 32]]},
    ]
    shapes = [shape | {"points": (np.array(shape["points"]) * scale).tolist()} for shape in shapes]
    content = {"imagePath": f"..\\{folder.name}\\a.png", "imageData": None, "shapes": shapes}
    content |= {"imageWidth": 100 * scale[0], "imageHeight": 80 * scale[1]}
    (folder / "other_name.json").write_text(json.dumps(content))
    (folder / "b.json").write_text('{"shapes": []}')


def as_coco(folder, scale=(1, 1), name="a.png"):
    size = {"width": 100 * scale[0], "height": 80 * scale[1]}
    content = {
        "images": [{"id": 7, "file_name": name, **size}, {"id": 0, "file_name": "b.png"}],
        "categories": [{"id": 3, "name": "fracture"}, {"id": 1, "name": "implant"}],
        "annotations": [
            {"image_id": 7, "category_id": 3, "bbox": np.multiply([10, 20, 20, 40], scale * 2).tolist()},
            {"image_id": 7, "category_id": 1, "bbox": np.multiply([50, 8, 20, 24], scale * 2).tolist()},
        ],
    }
    (folder / "coco.json").write_text(json.dumps(content))


def as_voc(folder, scale=(1, 1)):
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{name}</name><bndbox>{edges.format(*np.multiply(box, scale * 2))}</bndbox></object>"
        for name, box in BOXES["a"]
    )
    size = f"<size><width>{100 * scale[0]}</width><height>{80 * scale[1]}</height></size>"
    (folder / "Annotations").mkdir()
    (folder / "Annotations/a.xml").write_text(f"<annotation><filename>old.png</filename>{size}{objects}</annotation>")
    (folder / "Annotations/b.xml").write_text("<annotation></annotation>")
    (folder / "scanner.xml").write_text("<settings>")


def as_yolo(folder):
    (folder / "classes.txt").write_text("implant\nfracture\n")
    (folder / "a.txt").write_text("1 0.2 0.5 0.2 0.5\n\n0 0.5 0.1 0.7 0.1 0.6 0.4\n")
    (folder / "b.txt").touch()


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(BOXES):
        picture(tmp_path / f"{name}.png", seed)
    return tmp_path


@pytest.mark.parametrize("write", [as_table, as_labelme, as_coco, as_yolo, as_voc])
def test_every_layout_gives_the_same_boxes_and_an_image_without_one_is_normal(folder, write):
    write(folder)
    ill, normal = load_labelled(folder, FINDINGS)
    assert [label for label, _ in ill.boxes] == ["fracture", "implant"] and not normal.boxes
    np.testing.assert_allclose([box for _, box in ill.boxes], [box for _, box in BOXES["a"]])
    assert (ill.labels, normal.labels) == ({"fracture": 1, "implant": 1}, {"fracture": 0, "implant": 0})
    assert [case.labels for case in load_labelled(folder, ABNORMAL)] == [{"abnormal": 1}, {"abnormal": 0}]


@pytest.mark.parametrize("write", [as_labelme, as_coco, as_yolo, as_voc])
def test_an_image_that_nobody_annotated_is_not_taken_for_normal(folder, write, caplog):
    write(folder)
    picture(folder / "c.png", 2)
    assert [case.image for case in load_labelled(folder, FINDINGS)] == ["a.png", "b.png"]
    assert "1 image that nobody annotated" in caplog.text


def test_names_without_endings_find_their_images_and_their_boxes(folder):
    as_table(folder)
    (folder / "labels.csv").write_text("image\na\nc\n")
    picture(folder / "images/c.png")
    ill, normal = load_labelled(folder, FINDINGS)
    assert (ill.path, len(ill.boxes), normal.path) == (folder / "a.png", 2, folder / "images/c.png")
    picture(folder / "a.jpg")
    with pytest.raises(DemurError, match=r"could be .*a\.jpg or .*a\.png"):
        load_labelled(folder, FINDINGS)


@pytest.mark.parametrize("scale", [(4, 4), (0.5, 0.5), (6.4, 8)])
@pytest.mark.parametrize("write", [as_labelme, as_coco, as_voc])
def test_boxes_follow_an_image_that_was_resized_after_it_was_annotated(folder, write, scale):
    write(folder, scale)
    np.testing.assert_allclose([b for _, b in load_labelled(folder, FINDINGS)[0].boxes], [b for _, b in BOXES["a"]])


def test_a_size_that_is_stated_on_its_side_does_not_stretch_the_boxes(folder, caplog):
    as_coco(folder)
    file = folder / "coco.json"
    file.write_text(file.read_text().replace('"width": 100, "height": 80', '"width": 80, "height": 100'))
    assert load_labelled(folder, FINDINGS)[0].boxes[0].box == (10, 20, 30, 60)
    assert "states the width as the height for 1 image" in caplog.text


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("/data/upload/3/8f2a91bc-a.png", "a.png"),
        ("/data/upload/3/8f2a91bc-a.png", "images/8f2a91bc-a.png"),
        ("/data/upload/3/8f2a91bc-left_wrist_2.png", "films/left wrist (2).png"),
        ("http://localhost:8080/data/upload/3/8f2a91bc-a.png", "a.png"),
        ("/data/local-files/?d=study%5Cnorth%5Cleft%20wrist.png", "north/left wrist.png"),
    ],
)
@pytest.mark.parametrize("form", ["coco", "table"])
def test_label_studios_paths_are_found(tmp_path, form, name, file):
    for each in (file, "b.png", "south/left wrist.png"):
        picture(tmp_path / each)
    as_coco(tmp_path, name=name)
    if form == "table":
        (tmp_path / "labels.csv").write_text(f"image,fracture\n{name},1\n")
    case = load_labelled(tmp_path, FINDINGS)[0]
    assert (case.path, case.labels["fracture"]) == (tmp_path / file, 1)


def test_the_boxes_of_a_missing_image_do_not_land_on_its_namesake(folder):
    as_coco(folder, name="gone/b.png")
    missing, other = load_labelled(folder, FINDINGS)
    assert missing.path == folder / "gone/b.png" and not other.boxes


def test_label_studios_own_export_is_refused_with_what_to_do(folder):
    (folder / "project.json").write_text(json.dumps([{"data": {"image": "a.png"}, "annotations": []}]))
    with pytest.raises(DemurError, match="export the project as COCO"):
        load_labelled(folder, FINDINGS)


def test_pascal_vocs_image_sets_give_the_splits(folder):
    as_voc(folder)
    (folder / "ImageSets/Main").mkdir(parents=True)
    for name, text in (("train", "a"), ("test", "b"), ("trainval", "a"), ("fracture_val", "a 1")):
        (folder / f"ImageSets/Main/{name}.txt").write_text(f"{text}\n")
    assert [case.split for case in load_labelled(folder, FINDINGS)] == ["train", "test"]


def test_yolo_folders_give_splits_and_refer_to_the_upright_picture(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(picture(tmp_path / "images/val/a.png")).save(tmp_path / "images/val/a.png", exif=exif)
    (tmp_path / "labels/val").mkdir(parents=True)
    (tmp_path / "labels/val/a.txt").write_text("0 0.5 0.5 1 1\n")
    (tmp_path / "data.yaml").write_text("names:\n  0: fracture\n")
    (case,) = load_labelled(tmp_path, FINDINGS)
    assert case.split == "val" and case.boxes[0].box == (0, 0, 80, 100)


def test_yolo_files_are_found_in_any_folder_and_one_without_its_image_is_an_error(tmp_path):
    picture(tmp_path / "Images/Fractured/a.png")
    (tmp_path / "Annotations/YOLO").mkdir(parents=True)
    for name, text in (("classes", "fracture"), ("a", "0 0.5 0.5 1 1"), ("README", "Drawn in 2020.")):
        (tmp_path / f"Annotations/YOLO/{name}.txt").write_text(text)
    assert load_labelled(tmp_path, FINDINGS)[0].labels == {"fracture": 1}
    (tmp_path / "Annotations/YOLO/b.txt").write_text("0 0.5 0.5 1 1")
    with pytest.raises(DemurError, match=r"b\.txt has YOLO boxes, but not for exactly one image"):
        load_labelled(tmp_path, FINDINGS)


def test_a_coco_file_finds_images_beside_its_folder_and_names_their_split(folder):
    as_coco(folder)
    (folder / "annotations").mkdir()
    file = (folder / "coco.json").rename(folder / "annotations/instances.json")
    assert {case.split for case in load_labelled(file, FINDINGS)} == {""}  # though "test" is in the folder's name
    file = file.rename(folder / "annotations/instances_train2017.json")
    assert [(case.path, case.split) for case in load_labelled(file, FINDINGS)] == [
        (folder / name, "train") for name in ("a.png", "b.png")
    ]


@pytest.mark.parametrize(
    ("write", "name", "old", "new", "message"),
    [
        (as_table, "boxes.csv", "30;60", "10;60", "boxes.csv, row 2: it needs a label, and four numbers"),
        (as_table, "boxes.csv", "a.png;imp", "c.png;imp", "row 3: c.png is not in the label table"),
        (as_yolo, "a.txt", "1 0.2", "2 0.2", r"a.txt: line 1 is not valid YOLO \(its class is 2, but 2 are named"),
        (as_coco, "coco.json", '"image_id": 7', '"image_id": 8', "coco.json: annotation 1 is not valid COCO"),
        (as_voc, "Annotations/a.xml", "<xmin>50", "<xmin>", "a.xml: object 2 is not valid Pascal VOC"),
        (as_voc, "Annotations/a.xml", "</annotation>", "", "a.xml: its XML is not valid Pascal VOC"),
        (as_labelme, "other_name.json", '"points"', '"dots"', "other_name.json: a shape is not valid LabelMe"),
    ],
)
def test_a_faulty_annotation_is_named(folder, write, name, old, new, message):
    write(folder)
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(DemurError, match=message):
        load_labelled(folder, FINDINGS)


def test_the_audit_finds_a_box_outside_its_image_and_one_that_contradicts_the_label(folder):
    (folder / "labels.csv").write_text("image,fracture\na.png,1\nb.png,0\n")
    (folder / "boxes.csv").write_text("image,label,x1,y1,x2,y2\na.png,fracture,5,5,9,95\nb.png,fracture,5,5,9,9\n")
    outside, contradicted = audit(load_labelled(folder, FINDINGS), FINDINGS, None, 0).faults
    assert "row 2 (a.png): the fracture box (5, 5, 9, 95) lies outside the image of 100 x 80" in outside.message
    assert "row 3 (b.png): fracture is 0, but it has a box" in contradicted.message


def test_a_models_boxes_are_not_taken_for_labels(folder):
    (folder / "labels.csv").write_text("image,fracture\na.png,1\n")
    (folder / "boxes.csv").write_text("image,instance,label,score,x1,y1,x2,y2\na.png,0,fracture,0.9,5,5,9,9\n")
    assert not load_labelled(folder, FINDINGS)[0].boxes


def test_a_written_table_keeps_its_boxes(folder):
    as_coco(folder)
    cases = load_labelled(folder, FINDINGS)
    write_label_table(cases, folder / "run" / "splits.csv")
    assert [case.boxes for case in load_labelled(folder / "run/splits.csv", FINDINGS)] == [c.boxes for c in cases]


def test_mura_gives_labels_patients_studies_and_parts_from_its_folders_or_its_lists(tmp_path):
    names = [
        "train/XR_WRIST/patient00001/study1_positive/image1.png",
        "train/XR_WRIST/patient00001/study1_positive/image2.png",
        "valid/XR_HAND/patient00002/study1_negative/image1.png",
    ]
    top = tmp_path / "MURA-v1.1"
    for name in names:
        picture(top / name)
    picture(top / names[0].replace("image1", "._image1"))
    (top / "train_image_paths.csv").write_text("".join(f"MURA-v1.1/{name}\n" for name in names[:2]))
    (top / "valid_labeled_studies.csv").write_text("MURA-v1.1/valid/XR_HAND/patient00002/study1_negative/,0\n")

    def facts(cases):
        return [(c.labels["abnormal"], c.patient, c.study, c.split, c.extras["body_part"]) for c in cases]

    wrist = (1, "patient00001", "patient00001/WRIST/study1", "train", "wrist")
    hand = (0, "patient00002", "patient00002/HAND/study1", "test", "hand")
    assert facts(load_labelled(top, ABNORMAL)) == facts(load_labelled(tmp_path, ABNORMAL)) == [wrist, wrist, hand]
    assert facts(load_inputs([top / "valid"], ABNORMAL)) == [hand]
    assert facts(load_labelled(top / "train_image_paths.csv", ABNORMAL)) == [wrist, wrist]
    assert facts(load_labelled(top / "valid_labeled_studies.csv", ABNORMAL)) == [hand]
