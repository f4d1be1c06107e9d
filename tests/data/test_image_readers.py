import gzip
import hashlib
import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

import prunelab
from prunelab import PrunelabError, load_data
from prunelab.data import ArrayPreprocessing, Feed

IMAGES = np.random.RandomState(0).randint(0, 256, (12, 3, 32, 32), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3
NAMES = ("cat", "dog", "eel")


def stored(samples):
    return samples.store.inputs.numpy(), samples.labels.numpy()


def cifar(folder, layout, protocol=2):
    folder.mkdir(exist_ok=True)
    hundred = "100" in layout
    for name, rows in zip(
        ("train", "test") if hundred else ("data_batch_1", "test_batch"), (slice(8), slice(8, 12)), strict=True
    ):
        pixels = IMAGES[rows].reshape(-1, 3072)
        if "binary" in layout:
            np.column_stack([*[LABELS[rows] * 0] * hundred, LABELS[rows], pixels]).tofile(folder / f"{name}.bin")
        else:
            batch = {b"data": pixels, b"fine_labels" if hundred else b"labels": LABELS[rows].tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol))
    if "binary" in layout:
        (folder / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("\r\n".join(NAMES) + "\n\n")
    else:
        meta = {"fine_label_names" if hundred else "label_names": [name.encode() for name in NAMES]}
        (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol))
    return folder


@pytest.mark.parametrize("layout", ["binary 10", "binary 100", "python 10", "python 100"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_cifar(tmp_path, layout, protocol):
    data = load_data(cifar(tmp_path, layout, protocol))
    np.testing.assert_equal(stored(data.main), (IMAGES[:8], LABELS[:8]))
    np.testing.assert_equal(stored(data.test), (IMAGES[8:], LABELS[8:]))
    assert data.classes == NAMES


def test_a_cifar_batch_cannot_run_code(tmp_path):
    marker = tmp_path / "ran"

    class Touch:
        def __reduce__(self):
            return marker.touch, ()

    (cifar(tmp_path, "python 10") / "test_batch").write_bytes(pickle.dumps({"data": Touch()}))
    with pytest.raises(PrunelabError, match="asks to run"):
        load_data(tmp_path)
    assert not marker.exists()


def idx(folder, suffix=""):
    pack = gzip.compress if suffix else bytes
    for part, rows in (("train", slice(8)), ("t10k", slice(8, 12))):
        for kind, array in (("images-idx3", IMAGES[rows, 0]), ("labels-idx1", LABELS[rows])):
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{part}-{kind}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    return folder


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, suffix):
    data = load_data(idx(tmp_path, suffix))
    np.testing.assert_equal(stored(data.main), (IMAGES[:8, :1], LABELS[:8]))
    np.testing.assert_equal(stored(data.test), (IMAGES[8:, :1], LABELS[8:]))


def npz(folder, **arrays):
    np.savez(folder / "set.npz", **(arrays or {"x": IMAGES, "y": LABELS}))
    return folder / "set.npz"


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES.transpose(0, 2, 3, 1), "labels": LABELS, "notes": np.array([{}], object)},
        {"X": IMAGES.astype(float), "Y": LABELS[:, None]},
        {"x_train": IMAGES, "y_train": np.eye(3)[LABELS], "x_test": IMAGES[:2], "y_test": LABELS[:2]},
        {"train_images": IMAGES.astype(np.int64), "train_labels": np.array(NAMES)[LABELS]},
    ],
)
def test_npz(tmp_path, arrays):
    data = load_data(npz(tmp_path, **arrays))
    np.testing.assert_equal(stored(data.main), (IMAGES, LABELS))
    assert data.main.store.inputs.dtype == torch.uint8
    assert (data.test is not None) == ("x_test" in arrays)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": IMAGES}, "has the arrays a"),
        ({"x": IMAGES, "y": LABELS[:5]}, "5 labels"),
        ({"x": IMAGES, "y": LABELS - 0.5}, "whole number"),
        ({"x": np.array([{}], object), "y": LABELS}, "Object arrays"),
        ({"x": np.full((12, 3), np.nan), "y": LABELS}, "NaN"),
    ],
)
def test_a_bad_npz(tmp_path, arrays, message):
    with pytest.raises(PrunelabError, match=message):
        load_data(npz(tmp_path, **arrays))


@pytest.mark.parametrize(
    ("write", "victim"),
    [
        (lambda folder: cifar(folder, "binary 10"), "test_batch.bin"),
        (lambda folder: cifar(folder, "python 10"), "data_batch_1"),
        (idx, "train-images-idx3-ubyte"),
        (lambda folder: idx(folder, ".gz"), "t10k-images-idx3-ubyte.gz"),
        (npz, "set.npz"),
    ],
)
def test_a_truncated_file_is_named(tmp_path, write, victim):
    source = write(tmp_path)
    (tmp_path / victim).write_bytes((tmp_path / victim).read_bytes()[:-100])
    with pytest.raises(PrunelabError, match=victim):
        load_data(source)


def folders(root, names, size=(32, 32)):
    for number, name in enumerate(names):
        (root / name).mkdir(parents=True)
        Image.fromarray(IMAGES[number].transpose(1, 2, 0)).resize(size).save(root / name / "é 1.PNG")
        (root / name / ".DS_Store").write_text("stray")
    return root


def test_val_is_the_test_split_and_may_lack_classes(tmp_path):
    folders(tmp_path / "train", NAMES)
    folders(tmp_path / "val", ["eel"])
    data = load_data(tmp_path)
    assert (data.classes, data.val, data.test.labels.tolist()) == (NAMES, None, [2])
    np.testing.assert_equal(Feed(data.main, ArrayPreprocessing(), torch.device("cpu")).example(3).numpy(), IMAGES[:3])


def test_a_class_may_be_called_train(tmp_path):
    assert load_data(folders(tmp_path, ["bus", "train"])).classes == ("bus", "train")


def test_wordnet_folders_get_imagenets_indices(tmp_path):
    data = load_data(folders(tmp_path, ["n01443537", "n02099601", "n15075141"]))
    assert (data.main.labels.tolist(), data.class_count) == ([1, 207, 999], 1000)


@pytest.mark.parametrize("size", [(301, 250), (90, 333)])
def test_files_are_prepared_as_timm_prepares_them(tmp_path, size):
    data = load_data(folders(tmp_path, NAMES, size))
    artifact = prunelab.load_model("timm:resnet18.a1_in1k", data, pretrained=False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(artifact.model))
    ours = Feed(data.main, artifact.preprocessing, torch.device("cpu")).example(1)[0]
    torch.testing.assert_close(ours, transform(Image.open(tmp_path / "cat/é 1.PNG")))


def test_files_are_read_only_when_needed_and_a_bad_one_is_named(tmp_path):
    (folders(tmp_path, NAMES) / "dog/é 1.PNG").write_text("not an image")
    feed = Feed(load_data(tmp_path).main, ArrayPreprocessing(shape=(3, 32, 32)), torch.device("cpu"))
    assert feed.example(1).shape == (1, 3, 32, 32)
    with pytest.raises(PrunelabError, match="dog/é 1"):
        feed.example(2)


def test_a_named_set_is_downloaded_once(tmp_path, monkeypatch):
    archive = tmp_path / "cifar.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(cifar(tmp_path / "source", "python 10"), torchvision.datasets.CIFAR10.base_folder)
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", "https://example.invalid/cifar.tar.gz")
    monkeypatch.setattr(torchvision.datasets.utils, "_get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr(torchvision.datasets.utils, "_urlretrieve", lambda url, target: shutil.copy(archive, target))
    with pytest.raises(PrunelabError, match="Cannot download cifar10"):
        load_data("cifar10")
    assert not list((tmp_path / "cache").iterdir())
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    load_data("cifar10")
    archive.unlink()
    np.testing.assert_equal(stored(load_data("cifar10").main), (IMAGES[:8], LABELS[:8]))


@pytest.mark.parametrize("name", ["convnext_base.fb_in22k_ft_in1k_384", "resnet18", "border"])
@pytest.mark.parametrize("size", [(91, 40), (37, 120)])
def test_each_crop_mode_gives_timms_own_pixels(name, size, tmp_path, monkeypatch):
    from timm.data import create_transform
    from timm.models import get_pretrained_cfg

    config = get_pretrained_cfg("resnet18" if name == "border" else name)
    config.crop_mode = "border" if name == "border" else config.crop_mode
    monkeypatch.setattr("timm.models.get_pretrained_cfg", lambda _: config)
    for label in "ab":
        (tmp_path / label).mkdir()
        pixels = np.random.RandomState(0).randint(256, size=(*size, 3), dtype=np.uint8)
        (image := Image.fromarray(pixels)).save(tmp_path / label / "0.png")
    data = prunelab.load_data(tmp_path)
    model = prunelab.load_model("timm:test_resnet", data, pretrained=False, input_shape=[48])
    loaded = prunelab.load(model.save(tmp_path.with_name(f"{tmp_path.name}-artifact")))
    settings = {key: getattr(config, key) for key in ("crop_pct", "crop_mode", "interpolation", "mean", "std")}
    ours = loaded.preprocessing(data.main.store.read(data.main.rows[:1], loaded.preprocessing))[0]
    torch.testing.assert_close(ours, create_transform(48, **settings)(image))


def test_a_class_folder_whose_name_is_not_utf8_is_saved_and_predicted(tmp_path, cli):
    for number in range(20):
        (folder := tmp_path / "photos" / os.fsdecode([b"caf\xe9", b"caf\xe8"][number % 2])).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (4, 4), 200 * (number % 2) + number).save(folder / f"{number}.png")
    cli.json("train", "mlp:4", "--data", folder.parent, "--steps", 50, "--lr", 0.1, "--out", tmp_path / "a")
    cli.json("predict", tmp_path / "a", folder.parent, "--out", tmp_path / "p.csv")
    rows = [line.split(",") for line in (tmp_path / "p.csv").read_text(encoding="utf-8").splitlines()[1:]]
    assert {(label, file.split("/")[0]) for _, label, _, file in rows} == {
        (name, name) for name in ("caf\\xe9", "caf\\xe8")
    }
