import pytest
import torch

import prunelab
from prunelab.data import Feed
from prunelab.intrusion.captures import capture_files, frames
from tests.c_models import Library

pytestmark = pytest.mark.realdata


def resnet(real, depth):
    return (
        f"resnet{depth}",
        "--weights",
        real / f"resnets/resnet{depth}.safetensors",
        "--data",
        real / "cifar-10-batches-bin",
    )


@pytest.mark.parametrize(("depth", "accuracy"), [(20, 0.9173), (32, 0.9263), (44, 0.9310), (56, 0.9339)])
def test_published_accuracies(cli, real, depth, accuracy):
    assert cli.json("evaluate", *resnet(real, depth))["accuracy"] == accuracy


def test_consensus_on_resnet56(cli, real, tmp_path):
    flags = "--method", "consensus", "--keep", "flops=74%", "--no-latency"
    result = cli.json("prune", *resnet(real, 56), *flags, "--out", tmp_path / "a")
    assert (result["original"]["flops"], len(result["details"]["rounds"])) == (125_485_696, 7)
    assert round(result["flops_reduction_pct"], 2) == 26.32
    assert result["pruned"]["accuracy"] >= 0.865


def test_mnist(real):
    result = prunelab.train("mlp:300", real / "mnist", epochs=2)
    assert (result.measurement.samples, result.measurement.accuracy > 0.96) == (10_000, True)


def test_the_imagenet_sample_keeps_imagenets_indices(real):
    data = prunelab.load_data(real / "imagenet-sample")
    assert (data.class_count, len(data.test), len(data.test.labels.unique())) == (1000, 1000, 430)


def test_the_tables_rows_are_those_of_the_captures(real):
    def rows(data, label):
        store = data.main.store
        chosen = (data.main.labels == data.classes.index(label)).numpy()
        return {(h.tobytes(), p) for h, p in zip(store.headers[chosen], store.payloads[chosen], strict=True) if p}

    captures = prunelab.load_data(real / "packets/pcaps", drop="addresses")
    table = prunelab.load_data(real / "packets/iot-devices.csv.gz")
    assert len(rows(captures, "Benign") & rows(table, "Aria")) > 5


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("flows/unsw-nb15.csv.gz", {"label": "attack_cat", "drop": "id,label"}, 82_332),
        ("flows/cic-ids2017-sample.csv.gz", {}, 6311),
        ("flows/cic-ids2017-raw-head.csv", {}, None),
        ("packets/attacks.csv.gz", {}, 22_927),
        ("packets/aci-first-rows.csv", {"split": "rows"}, 5),
    ],
)
def test_tables_load_whole_and_finite(real, name, options, rows):
    data = prunelab.load_data(real / name, **options)
    assert len(data.main) == (rows or len((real / name).read_bytes().splitlines()) - 1)
    feed = Feed(data.main, data.main.store.fit(data.main), torch.device("cpu"))
    assert all(inputs.isfinite().all() for inputs, _ in feed.batches())


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("unsw-nb15.csv.gz", {"id": "ids"}), ("cic-ids2017-sample.csv.gz", {}), ("cic-ids2017-raw-head.csv", {})],
)
def test_no_measurement_of_a_flow_is_left_out(real, name, left_out):
    assert prunelab.load_data(real / "flows" / name).reading.options.left_out == left_out


def test_a_detector_is_trained_and_pruned(cli, real, tmp_path):
    usual = "--data", real / "packets/iot-devices.csv.gz", "--use", "addresses", "--epochs", 15, "--out"
    trained = cli.json("train", "ids-small", *usual, tmp_path / "base")
    flags = "--method", "thinet", "--keep", "params=50%", "--no-latency"
    pruned = cli.json("prune", tmp_path / "base", *flags, *usual, tmp_path / "small")
    assert min(trained["accuracy"], pruned["pruned"]["accuracy"]) > 0.85
    # Two of the 27 classes have one test row, so each moves macro-F1 by up to 0.037 with the processor's rounding.
    assert min(trained["macro_f1"], pruned["pruned"]["macro_f1"]) > 0.73


def test_the_c_gives_predicts_class_on_every_capture(real, tmp_path):
    captures = real / "packets/pcaps"
    artifact = prunelab.train("mlp:16", captures, epochs=2).artifact
    prunelab.export(artifact, tmp_path)
    library = Library(tmp_path, len(artifact.classes))
    for file in capture_files(captures):
        found = {row: library.predict_packet(frame)[0] for row, (_, frame) in enumerate(frames(file), 1)}
        expected = {each.row: each.label for each in prunelab.predict(artifact, file)}
        assert {row: artifact.classes[number] for row, number in found.items() if number >= 0} == expected
