"""Small files that claim to be huge. One process opens them all, under a cap on its memory."""

import gzip
import io
import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import prunelab
from prunelab import PrunelabError

STORED = Path(__file__).parent / "artifact" / "stored"
MOST_GROWTH = 300 * 2**20
CAPPED = """
import json, resource, sys, timm, prunelab
from prunelab import load, load_data, load_model, run_study, train, write_report
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**31,) * 2)
peak = lambda: 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
found = {}
for name, call in json.loads(sys.argv[1]).items():
    before = peak()
    try:
        found[name] = [repr(type(eval(call))), 0]
    except Exception as error:
        found[name] = [f"{type(error).__name__}: {error}", peak() - before]
print(json.dumps(found))
"""
CASES = {}


def case(message):
    return lambda write: CASES.setdefault(write.__name__, (write, message))


def manifest(folder, **change):
    file = shutil.copytree(STORED / "keep-channels", folder / "a") / "prunelab.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    return f"load({str(file.parent)!r})"


def data(file, content):
    file.write_bytes(content)
    return f"load_data({str(file)!r})"


def npy_header(shape):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def claiming_more(file):
    """The last entry of a zip file, with 4 GB as its size."""
    content = bytearray(file.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 24, 2**32 - 2)
    file.write_bytes(content)
    return str(file)


def cifar(folder, content):
    for name in ("data_batch_1", "test_batch"):
        (folder / name).write_bytes(content)
    return f"load_data({str(folder)!r})"


@case("limit")
def widths_of_the_base(folder):
    return manifest(
        folder, base={"name": "mlp:" + ",".join(["9000"] * 40), "arguments": {"in_features": 4, "num_classes": 3}}
    )


@case("limit for img_size")
def size_of_the_images(folder):
    return manifest(folder, base={"name": "timm:vit_base_patch16_224", "arguments": {"img_size": 40_000}})


@case("does not fit")
def widths_of_an_edit(folder):
    return manifest(
        folder, edits=[{"kind": "replace_model", "inputs": {"size": 4, "keep": "0"}, "widths": [2**24] * 2}]
    )


@case("limit")
def positions_of_an_edit(folder):
    wide = {"kind": "replace_layers", "layers": {"1": {"in_features": 2**30, "out_features": 1}}}
    kept = {"kind": "keep_inputs", "layer": "1", "inputs": {"size": 2**30, "keep": f"1-{2**30 - 1}"}}
    return manifest(folder, edits=[wide, kept])


@case("limit")
def size_of_a_manifest(folder):
    call = manifest(folder)
    os.truncate(folder / "a" / "prunelab.json", 2**33)
    return call


@case("damaged")
def header_of_the_weights(folder):
    call = manifest(folder)
    (folder / "a" / "model.safetensors").write_bytes(struct.pack("<Q", 2**36) + b"{}")
    return call


@case("limit")
def header_in_an_npz(folder):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", npy_header((2**20, 2**12)))
        archive.writestr("y.npy", npy_header((2**20,)))
    return data(folder / "a.npz", content.getvalue())


@case("limit")
def entry_of_an_npz(folder):
    np.savez_compressed(folder / "a.npz", x=np.zeros((2, 2)), y=np.zeros(2))
    return f"load_data({claiming_more(folder / 'a.npz')!r})"


@case("limit")
def header_of_an_idx_file(folder):
    (folder / "train-labels-idx1-ubyte.gz").touch()
    return data(folder / "train-images-idx3-ubyte.gz", gzip.compress(struct.pack(">4I", 0x803, 2**20, 2**7, 2**7)))


@case("limit")
def memo_of_a_cifar_batch(folder):
    return cifar(folder, b"\x80\x02}r" + struct.pack("<I", 2**26) + b".")


@case("bytes")
def length_in_a_cifar_batch(folder):
    return cifar(folder, b"\x80\x05\x96" + struct.pack("<Q", 2**30) + b".")


@case("Cannot read the CIFAR batch")
def nested_labels_of_a_cifar_batch(folder):
    labels = [0] * 100
    for _ in range(3):
        labels = [labels] * 100
    return cifar(folder, pickle.dumps({"data": np.zeros((1, 3072), np.uint8), "labels": labels}))


@case("limit")
def shape_in_a_checkpoint(folder):
    torch.save({"linear.weight": torch.zeros(1).expand(2**27, 64)}, folder / "a.pt")
    return f"load_model('resnet20', weights={str(folder / 'a.pt')!r})"


@case("limit")
def entry_of_a_checkpoint(folder):
    torch.save({"linear.weight": torch.zeros(1)}, folder / "a.pt")
    return f"load_model('resnet20', weights={claiming_more(folder / 'a.pt')!r})"


@case("limit")
def line_of_a_table(folder):
    return data(folder / "a.csv.gz", gzip.compress(b"a" * 2**24) * 200)


@case("limit")
def columns_of_a_table(folder):
    return data(folder / "a.csv", b"a," * 60_000 + b"label\n")


@case("Check load_data(label=")
def classes_of_a_table(folder):
    return data(folder / "a.csv", b"a,label\n" + b"".join(b"1,%d\n" % row for row in range(20_000)))


@case("limit")
def shape_of_an_image(folder):
    for name in "ab":
        (folder / name).mkdir()
        for number in range(5):
            Image.new("L", (60_000, 1)).save(folder / name / f"{number}.png")
    return f"train('mlp:2', {str(folder)!r}, steps=1)"


@case("limit")
def cells_of_a_study(folder):
    search = {"grid": {"lr": [0.1] * 300, "weight_decay": [0.1] * 300}, "seeds": list(range(300))}
    study = {"models": "mlp:4", "data": "digits", "methods": "auto", "budgets": "flops=50%", "search": search}
    return f"run_study({study}, dry_run=True)"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    calls = {name: write(tmp_path_factory.mktemp(name)) for name, (write, _) in CASES.items()}
    return json.loads(subprocess.check_output([sys.executable, "-c", CAPPED, json.dumps(calls)]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cap on memory")
@pytest.mark.parametrize("name", CASES)
def test_a_claim_past_the_limits_is_refused_before_it_is_allocated(outcomes, name):
    message, growth = outcomes[name]
    assert message.startswith("PrunelabError")
    assert CASES[name][1] in message
    assert growth < MOST_GROWTH


@pytest.mark.parametrize("name", ["model.safetensors", "prunelab.json"])
def test_an_artifact_does_not_lead_out_of_its_folder(tmp_path, name):
    folder = shutil.copytree(STORED / "keep-channels", tmp_path / "a")
    (tmp_path / "link").symlink_to(folder)
    assert prunelab.load(tmp_path / "link").manifest.edits
    (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    with pytest.raises(PrunelabError, match="leads out of"):
        prunelab.load(folder)


def test_a_column_gets_a_bounded_number_of_features(tmp_path):
    (tmp_path / "a.csv").write_text("name,label\n" + "".join(f"n{row},{row % 2}\n" for row in range(5000)))
    assert prunelab.load_model("mlp:2", tmp_path / "a.csv").preprocessing.shape == (256,)


def test_a_study_does_not_lead_out_of_its_folder(tmp_path):
    folder = shutil.copytree(STORED.parents[1] / "study/stored/format-1", tmp_path / "study")
    (folder / "cells").symlink_to((folder / "cells").rename(tmp_path / "cells"))
    with pytest.raises(PrunelabError, match="leads out of"):
        prunelab.write_report(folder)
