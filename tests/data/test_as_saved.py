"""Files as people save them give what the clean ones do."""

import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data import ArrayPreprocessing, Feed

TABLES = {
    "table": [
        ["flow_rate", "proto", "label"],
        ["1.5", "tcp", "Benign"],
        ["-2", "udp", "Scan"],
        ["300", "tcp", "Benign"],
        ["4e2", "udp", "Benign"],
    ],
    "packets": [
        ["srcip", "sport", "dstip", "dsport", "protocol_m", "sttl", "total_len", "payload", "label"],
        ["10.0.0.1", "80", "10.0.0.2", "5000", "tcp", "64", "44", "0aff1b2c", "Benign"],
        ["10.0.0.3", "53", "10.0.0.2", "5001", "udp", "63", "28", "", "Scan"],
        ["10.0.0.1", "80", "10.0.0.4", "5002", "tcp", "64", "42", "1234", "Benign"],
        ["10.0.0.1", "81", "10.0.0.4", "5002", "tcp", "64", "42", "12e4", "Benign"],
    ],
}


def text(rows, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def hexadecimal(rows, respell):
    return text([[respell(cell) if cell in ("0aff1b2c", "1234", "12e4") else cell for cell in row] for row in rows])


SAVED = {
    "semicolons": lambda rows: text(rows, ";"),
    "tabs": lambda rows: text(rows, "\t"),
    "a BOM and CRLF": lambda rows: "\ufeff" + text(rows, end="\r\n"),
    "quotes": lambda rows: text([[f'"{cell}"' for cell in row] for row in rows]),
    "spaces after commas": lambda rows: text(rows, ", "),
    "empty rows": lambda rows: text([[], rows[0], [], [""] * len(rows[0]), *rows[1:], [], []]),
    "rows of spaces": lambda rows: text([*rows[:2], ["  "], [" "] * len(rows[0]), ["", ""], *rows[2:], ["\t"]]),
    "a title": lambda rows: text([["Export of 3 May"], [], *rows], ";", "\r\n"),
    "a padded title": lambda rows: text([["Export"] + [""] * (len(rows[0]) - 1), *rows]),
    "other headers": lambda rows: text([[f" {name.upper().replace('_', ' ')} " for name in rows[0]], *rows[1:]]),
    "reordered columns": lambda rows: text([row[::-1] for row in rows]),
    "respelt labels": lambda rows: text([*rows[:-1], [*rows[-1][:-1], " BENIGN "]]),
    "upper-case hex": lambda rows: hexadecimal(rows, str.upper),
    "hex with colons": lambda rows: hexadecimal(rows, lambda cell: bytes.fromhex(cell).hex(":")),
}


def content(file, saved, **options):
    file.write_bytes(saved.encode())
    data = load_data(file, **options)
    return data.main.fingerprint(), data.classes


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("way", SAVED)
def test_a_table(tmp_path, capsys, kind, way):
    clean = content(tmp_path / "clean.csv", text(TABLES[kind]))
    assert content(tmp_path / "März's [copy] 2.CSV", SAVED[way](TABLES[kind])) == clean
    assert (clean[1], capsys.readouterr().err) == (("Benign", "Scan"), "")


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_without_a_header_names_the_flags_that_settle_it(tmp_path, kind):
    header, *rows = TABLES[kind]
    with pytest.raises(PrunelabError, match="header=False"):
        content(tmp_path / "t.csv", text(rows))
    assert content(tmp_path / "t.csv", text(rows), columns=header) == content(
        tmp_path / "clean.csv", text(TABLES[kind])
    )
    with pytest.raises(PrunelabError, match=r"columns=\.\.\.\) has 2 names"):
        load_data(tmp_path / "t.csv", columns="a,label")


def test_without_a_header_a_first_row_of_mostly_empty_cells_stays(tmp_path):
    (tmp_path / "t.csv").write_text("A title\n,,,x\n1,2,3,y\n4,5,6,y\n")
    assert load_data(tmp_path / "t.csv", header=False).main.labels.tolist() == [0, 1, 1]


def test_no_header_from_training_to_prediction(cli, tmp_path):
    rows = [[str(row % 2 + row / 100), str(row % 7), "ab"[row % 2]] for row in range(60)]
    (tmp_path / "t.csv").write_text(text(rows))
    (tmp_path / "new.csv").write_text("0.1,3\n1.4,3\n")
    cli.json(
        "train",
        "mlp:8",
        "--data",
        tmp_path / "t.csv",
        "--no-header",
        "--steps",
        99,
        "--lr",
        0.05,
        "--out",
        tmp_path / "a",
    )
    assert cli.json("evaluate", tmp_path / "a", "--data", tmp_path / "t.csv")["samples"] == 12
    found = cli.json("predict", tmp_path / "a", tmp_path / "new.csv", "--no-header")["predictions"]
    assert [each["label"] for each in found] == ["a", "b"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("a,label\n1,x\n".encode("utf-16"), "encoding="),
        ("a,label\n1,x\n".encode("utf-16-le"), "encoding="),
        (("a,label\n" + "1,x\n" * 9000 + "2,é\n").encode("latin-1"), "line 9002: .*encoding="),
        (b"a,b,label\n1,2,x\n  \n3,y\n", "line 4: the row has 2 cells, and the header has 3"),
    ],
    ids=["utf-16", "utf-16 without a BOM", "latin-1 far down", "a short row"],
)
def test_what_cannot_be_read_is_named(tmp_path, saved, message):
    (tmp_path / "t.csv").write_bytes(saved)
    with pytest.raises(PrunelabError, match=message):
        load_data(tmp_path / "t.csv")


@pytest.mark.parametrize("cells", [["unknown", "unknown", "unknown", "7"], ["12 ms", "7.5 ms", "3 ms", "40 ms"]])
def test_numbers_never_become_categories_in_silence(tmp_path, capsys, cells):
    saved = text([["delay", "label"], *([cell, "x"] for cell in cells)])
    content(tmp_path / "t.csv", saved)
    assert 'categorical="delay"' in capsys.readouterr().err
    content(tmp_path / "t.csv", saved, categorical="delay")
    assert capsys.readouterr().err == ""


# Dark on the left, and light on the right.
PIXELS = np.tile(np.repeat(np.array([40, 200], np.uint8), 16), (32, 1))


def test_a_category_is_one_however_its_accents_are_written(tmp_path):
    cities = ["Orléans", unicodedata.normalize("NFD", "Orléans"), "Lyon", "Lyon"] * 10
    rows = [["n", "city", "label"], *([str(n), city, "ab"[n % 2]] for n, city in enumerate(cities))]
    (tmp_path / "cities.csv").write_bytes(text(rows).encode())
    data = load_data(tmp_path / "cities.csv", use="n")
    preprocessing = prunelab.load_model("mlp:2", data).preprocessing
    inputs, _ = Feed(data.main, preprocessing, torch.device("cpu")).take(torch.arange(4))
    assert (preprocessing.shape, inputs[:, :2].tolist()) == ((3,), [[0, 1], [0, 1], [1, 0], [1, 0]])


def test_images_of_any_kind_give_the_same_picture(tmp_path, capsys):
    (folder := tmp_path / "mes photos d'été" / "café").mkdir(parents=True)
    grey, turned = Image.fromarray(PIXELS), Image.Exif()
    turned[0x0112] = 6
    grey.save(folder / "grey.PNG")
    grey.convert("RGB").resize((96, 96), Image.Resampling.NEAREST).save(folder / "large é.JPG", quality=95)
    grey.convert("RGBA").save(folder / "alpha.png")
    grey.convert("LA").save(folder / "grey alpha.png")
    grey.convert("P").save(folder / "palette.png", transparency=bytes([255] * 255 + [0]))
    grey.convert("CMYK").save(folder / "print.jfif", quality=95)
    grey.convert("RGB").rotate(90).save(folder / "phone.jpeg", exif=turned, quality=95)
    for name in ("deep.png", "deep.pgm"):
        Image.fromarray(PIXELS.astype(np.uint16) * 257).save(folder / name)
    grey.convert("I").save(folder / "integers.tif")
    for stray in (".DS_Store", "._grey.PNG", "Thumbs.db", "notes.txt", "IMG_1.HEIC", "../.DS_Store"):
        (folder / stray).write_text("stray")
    (folder / "album.jpg").mkdir()
    data = load_data(folder.parent)
    assert (len(data.main), "IMG_1.HEIC cannot be read" in capsys.readouterr().err) == (10, True)
    images = Feed(data.main, ArrayPreprocessing(shape=(3, 32, 32)), torch.device("cpu")).example(10).numpy()
    away_from_the_edge = np.r_[:15, 17:32]
    assert np.abs(images.astype(int) - PIXELS)[..., away_from_the_edge].max() <= 2


def write_images(root, names, count):
    for name in names:
        (root / name).mkdir(parents=True)
        for number in range(count):
            Image.fromarray(PIXELS).save(root / name / f"{number}.png")


def test_a_held_out_folder_may_spell_a_class_otherwise(tmp_path):
    write_images(tmp_path / "train", ["café", "tea"], 1)
    write_images(tmp_path / "Val", [unicodedata.normalize("NFD", "café"), "Tea"], 1)
    data = load_data(tmp_path)
    assert (data.classes, data.test.labels.tolist()) == (("café", "tea"), [1, 0])


def test_all_unreadable_images_are_named_before_training(tmp_path, monkeypatch):
    write_images(tmp_path, "ab", 40)
    model = prunelab.load_model("resnet20", tmp_path)
    (tmp_path / "a" / "17.png").write_text("<html>")
    (tmp_path / "b" / "39.png").write_bytes(b"")
    monkeypatch.setattr("prunelab.training.Trainer.fit", None)
    with pytest.raises(PrunelabError, match=r"a/17\.png, b/39\.png"):
        prunelab.train(model, tmp_path)


@pytest.mark.parametrize(
    ("model", "shape"),
    [("mlp:4", (1, 32, 32)), ("resnet20", (1, 32, 32)), ("timm:test_resnet", (3, 160, 160))],
)
def test_a_model_without_weights_is_made_to_fit_a_folder_of_grey_images(tmp_path, model, shape):
    write_images(tmp_path, "ab", 4)
    artifact = prunelab.load_model(model, tmp_path, pretrained=False)
    assert (artifact.preprocessing.shape, prunelab.evaluate(artifact, tmp_path).samples > 0) == (shape, True)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("inner", ["\n", "\r\n"])
@pytest.mark.parametrize("place", ["title", "header", "cell"])
def test_a_line_break_in_quotes_is_part_of_its_cell(tmp_path, ending, inner, place):
    broken = f'"two{inner}lines"'
    rows = [[broken if place == "header" else "a", "b", "label"], ["1", "x", "p"], ["2", "y", "q"], ["3", "x", "q"]]
    rows[1][1] = broken if place == "cell" else "x"
    rows = [[broken, "", ""]] * (place == "title") + rows
    (tmp_path / "t.csv").write_bytes("".join(",".join(row) + ending for row in rows).encode())
    data = load_data(tmp_path / "t.csv")
    assert [data.classes[label] for label in data.main.labels] == ["p", "q", "q"]
