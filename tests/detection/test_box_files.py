"""Boxes in YOLO's and COCO's forms, as users save them, and their way into a model's input."""

import json
import shutil

import pytest
import torch
from PIL import Image

import prunelab
from prunelab import ArrayPreprocessing, PrunelabError
from prunelab.data import Feed
from prunelab.data.boxes import with_model_classes
from tests.boxes import HEIGHT, NAMES, WIDTH, scenes, write_coco, write_yolo

COUNTS = 4, 2, 3
AS_STORED = ArrayPreprocessing(shape=(3, HEIGHT, WIDTH), mean=[0], std=[1])


def boxes_of(source, part="main", preprocessing=AS_STORED, classes=NAMES, first=0):
    """Each image's rows of a class and four corners."""
    samples = getattr(with_model_classes(prunelab.load_data(source), classes, first)[0], part)
    placed = samples.store.placed(samples.rows, preprocessing)
    return [
        [(int(kind), *box.round().int().tolist()) for kind, box in zip(b.classes, b.corners, strict=True)]
        for b in placed
    ]


def drawn(part="train"):
    return [found for own, _, _, found in scenes(COUNTS) if own == part]


@pytest.fixture
def yolo(tmp_path):
    return write_yolo(tmp_path / "shapes", COUNTS)


@pytest.fixture
def label(yolo):
    return yolo.parent / "labels/train/000.txt"


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "coco", COUNTS, ids=(3, 18))


def test_both_forms_give_the_boxes_that_were_drawn(yolo, coco):
    for source in (yolo, yolo.parent, coco):
        assert [boxes_of(source, part) for part in ("main", "val", "test")] == [drawn(), drawn("val"), drawn("test")]


@pytest.mark.parametrize(
    "text",
    [
        "train: ../images/train\nval: ../images/val\ntest:\nnc: 2\nnames: ['Red', ' GREEN']",
        "path: shapes\ntrain: [images/train]\nvalid: images/val\ntest: null\nnames:\n  1: green\n  0: red",
        "\ufeffPath: .\r\nTrain: images\\train\r\nVal: images\\val\r\nnc: 2\r\n",
        "train: listed.txt\nval: images/val\nnames: [red, green]\ndownload: |\n  open('ran', 'w')",
    ],
)
def test_a_yaml_as_users_write_it(text, yolo, monkeypatch):
    monkeypatch.chdir(yolo.parent)
    yolo.write_text(text, encoding="utf-8")
    (yolo.parent / "listed.txt").write_text("".join(f"./images/train/00{number}.png\n\n" for number in range(4)))
    # A single held-out part is the test.
    assert (boxes_of(yolo), boxes_of(yolo, "test")) == (drawn(), drawn("val"))
    assert not (yolo.parent / "ran").exists()


@pytest.mark.parametrize(
    "respelt",
    [
        lambda text: text.replace(" ", ","),
        lambda text: text.replace(" ", ", "),
        lambda text: text.replace(" ", ",").replace("\n", ",\n"),
        lambda text: text.replace(" ", "\t").replace(".", ","),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: "\ufeff\n" + text.replace("\n", " \r\n\r\n") + text,
    ],
)
def test_labels_as_users_save_them(respelt, yolo, label):
    label.write_text(respelt(label.read_text()), encoding="utf-8")
    assert boxes_of(yolo) == drawn()


def test_names_in_capitals_lose_no_boxes(yolo, label, coco):
    label.rename(label.with_suffix(".TXT"))
    (coco / "annotations/instances_train2017.json").rename(coco / "annotations/Instances_train2017.JSON")
    (coco / "annotations").rename(coco / "Annotations")
    assert boxes_of(yolo) == boxes_of(coco) == drawn()


def test_numbers_as_texts_in_a_coco_file_and_boxes_of_no_image(coco, capsys):
    file = coco / "annotations/instances_train2017.json"
    content = json.loads(file.read_text(), parse_int=str)
    content["images"][0]["id"] = int(content["images"][0]["id"])
    content["annotations"].append(content["annotations"][0] | {"image_id": 404})
    file.write_text(json.dumps(content))
    assert boxes_of(coco) == drawn()
    assert not any(boxes.crowds.any() for boxes in prunelab.load_data(coco).main.store.boxes)
    assert "does not list, left out: 404" in capsys.readouterr().err


def test_a_polygon_is_its_box_and_no_file_is_background_and_a_box_of_no_size_is_counted(yolo, label, capsys):
    label.write_text("1 0.25 0.25 0.5 0.5 0.375 0.75\n0 0.5 0.5 0 0.2\n")
    label.with_stem("001").unlink()
    assert boxes_of(yolo) == [[(1, 24, 16, 48, 48)], [], *drawn()[2:]]
    assert "1 box of no size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("0 48 32 20 20", "Line 1 of .*000.txt is in pixels"),
        ("0 0.95 0.5 0.4 0.2", "000.txt has a box outside the image"),
        ("0 nan 0.5 0.4 0.2", "000.txt has a box outside the image"),
        ("2 0.5 0.5 0.2 0.2", "has the class 2, and `?names`? lists only 2"),
        ("red 0.5 0.5 0.2 0.2", "is not a row of numbers"),
        ("0 0.5 0.5 0.2 0.2 0.9", "has 6 numbers"),
    ],
)
def test_a_bad_label_is_named(row, cause, yolo, label):
    label.write_text(row)
    with pytest.raises(PrunelabError, match=cause):
        prunelab.load_data(yolo)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: gone\nnames: [a]\ndownload: x.zip", "train points to .*gone, which does not exist"),
        ("train: labels\nnames: [a]", "which has no images"),
        ("train: images/train", "has no `?names"),
        ("", "has no `?names"),
        ("names: [a]", "names no images"),
        ("train: [", "Cannot read .*line 1: expected"),
        ("train: images/train\nnames:\n\t0: a", "line 3: found character .* that cannot start"),
        ('names: [a]\npath: "C:\\Users\\me"', "line 2: expected escape sequence"),
        ("- images/train", "it has no keys"),
        ("val: images/val\nvalid: images/test\nnames: [a, b]", "names the part val twice"),
    ],
)
def test_a_bad_yaml_is_named(text, cause, yolo):
    yolo.write_text(text)
    with pytest.raises(PrunelabError, match=cause):
        prunelab.load_data(yolo)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda own: own["annotations"][0].update(bbox=[90, 10, 30, 10]), "000.png has a box outside the image"),
        (lambda own: [each.update(bbox=[0.1, 0.1, 0.5, 0.5]) for each in own["annotations"]], "are shares"),
        (lambda own: own["annotations"][0].update(category_id=5), "category 5, which is not listed"),
        (lambda own: own["images"][1].update(file_name="gone.png"), "images that are not in .*gone.png"),
        (lambda own: own.pop("categories"), "Cannot read"),
    ],
)
def test_a_bad_coco_file_is_named(change, cause, coco):
    file = coco / "annotations/instances_train2017.json"
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))
    with pytest.raises(PrunelabError, match=cause):
        prunelab.load_data(coco)


def test_cocos_form_with_the_annotations_beside_the_images(coco):
    for part, name in (("train", "train"), ("val", "valid"), ("test", "test")):
        shutil.move(coco / f"{part}2017", coco / name)
        shutil.move(coco / f"annotations/instances_{part}2017.json", coco / name / "_annotations.coco.json")
    assert boxes_of(coco, "val") == drawn("val")


def test_classes_go_by_name_and_else_by_number(yolo, coco):
    def kinds(source, classes, first=0):
        return [row[0] for image in boxes_of(source, classes=classes, first=first) for row in image]

    own, numbered = kinds(yolo, NAMES), list(map(str, range(20)))
    assert kinds(yolo, ["Green", "blue", "Red"]) == [2 - 2 * each for each in own]
    assert kinds(yolo, numbered[:3], first=1) == [each + 1 for each in own]
    assert kinds(coco, ["LABEL_0", "LABEL_1"]) == own
    assert kinds(coco, numbered, first=1) == [(3, 18)[each] for each in own]
    for classes, first in ((["red", "blue"], 0), (["0"], 0), (numbered, 1)):
        with pytest.raises(PrunelabError, match=r"classes that the model does not know.*green"):
            kinds(yolo, classes, first)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border", "corner"])
@pytest.mark.parametrize("is_turned", [False, True])
def test_boxes_lie_on_their_rectangles_in_the_models_input(crop_mode, is_turned, yolo):
    file = yolo.parent / "images/train/000.png"
    if is_turned:
        exif = Image.Exif()
        exif[274] = 6
        Image.open(file).transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)
    preprocessing = ArrayPreprocessing(shape=(3, 128, 128), mean=[0], std=[1], crop_mode=crop_mode, antialias=False)
    images, _ = Feed(prunelab.load_data(yolo).main, preprocessing, torch.device("cpu")).take(torch.arange(4))
    for image, rows in zip(images, boxes_of(yolo, preprocessing=preprocessing), strict=True):
        expected = torch.zeros(2, 128, 128, dtype=torch.bool)
        for kind, left, top, right, bottom in rows:
            expected[kind, top:bottom, left:right] = True
        found = image[:2] > 0.56
        assert (found & expected).sum() / (found | expected).sum() > 0.95


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("data.yaml", "source: a camera"),
        ("data.yaml", "not: ["),
        ("data.yaml", "train: {epochs: 3}"),
        ("data.yaml", "train: .\nnames: [cat, dog]"),
        ("annotations/meta.json", '{"images": [], "categories": []}'),
        ("annotations/train.json", None),
    ],
)
def test_folders_of_classes_stay_classes_whatever_lies_beside_them(name, text, tmp_path):
    for kind in ("cat", "dog"):
        (tmp_path / kind).mkdir()
        Image.new("RGB", (8, 8)).save(tmp_path / kind / "a.png")
    with_boxes = {
        "images": [{"id": 1, "file_name": "cat/a.png", "height": 8, "width": 8}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text or json.dumps(with_boxes))
    assert prunelab.load_data(tmp_path).classes == ("cat", "dog")
