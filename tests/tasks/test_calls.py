"""Several inputs and outputs, masks, sizes that differ, and loaders."""

import json

import onnxruntime
import pytest
import torch
from sklearn.metrics import accuracy_score, jaccard_score
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, get_worker_info

import prunelab
from prunelab import PrunelabError
from tests.any_models import Tagger, TwoByTwo, UNet, smooth_images, token_batch
from tests.c_models import Library
from tests.networks import Net, blobs, fitted

A, B = torch.randn(2, 300, 3, generator=torch.Generator().manual_seed(0))
B = B[:, :2]


@pytest.mark.parametrize(
    "data",
    [
        ((A, B), torch.zeros(300)),
        {"b": B, "a": A, "gain": 2.0},
        [{"a": a, "b": b} for a, b in zip(A.split(64), B.split(64), strict=True)],
        DataLoader([{"a": a, "b": b, "labels": 0.5} for a, b in zip(A, B, strict=True)], 32, shuffle=True),
    ],
    ids=["a tuple", "keywords", "a list", "a loader"],
)
def test_every_output_is_kept_whatever_its_scale(data):
    model = TwoByTwo().eval()
    result = prunelab.prune(model, data, keep="params=40%")
    before, after = model(A, B), result.model(A, B)
    assert (result.task, list(result.fidelity), after["more"][1]) == ("match", ["large", "more_0"], None)
    for old, new in ((before["large"], after["large"]), (before["more"][0], after["more"][0])):
        assert (new - old).square().mean() < 0.02 * old.var(0).mean()


@pytest.mark.slow
def test_exports_have_every_input_and_output_by_name_without_data(tmp_path):
    result = prunelab.prune(TwoByTwo().eval(), {"b": B, "a": A, "gain": 2.0}, keep="params=60%")
    loaded, expected = prunelab.load(result.save(tmp_path / "a"), base=TwoByTwo()), result.model(A, B, 2.0)
    for name in ("a.onnx", "a.pt2"):
        prunelab.export(loaded, tmp_path / name)
    found = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(["more_0", "large"], {"a": A.numpy(), "b": B.numpy()})
    torch.testing.assert_close(
        list(map(torch.from_numpy, found)), [expected["more"][0], expected["large"]], rtol=1e-3, atol=1e-3
    )
    torch.testing.assert_close(torch.export.load(tmp_path / "a.pt2").module()(a=A, b=B, gain=2.0), expected)
    plain = prunelab.export(loaded, tmp_path / "b.onnx", int8=True, data={"b": B, "a": A, "gain": 2.0})
    assert 0 < max(plain.fidelity.values()) < 0.1
    with pytest.raises(PrunelabError, match="The C takes one tensor"):
        prunelab.export(loaded, tmp_path / "c")


@pytest.mark.slow
def test_a_regression_goes_to_c(tmp_path):
    model = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 2))
    result = prunelab.prune(model, (A, B), keep="params=50%")
    assert result.original.figures["squared_error"] == pytest.approx((model(A) - B).square().mean().item(), rel=0.4)
    prunelab.export(result.artifact, tmp_path / "c")
    assert list(Library(tmp_path / "c", 2).predict(A[0])[1]) == pytest.approx(result.model(A[0]).tolist(), abs=1e-5)
    with pytest.raises(PrunelabError, match=r"whole number.*name the task match"):
        prunelab.prune(model, (A, B), task="classify", keep="params=50%")


def tagged(padding_id):
    batches = [token_batch(16, 6 + 2 * number, number) for number in range(8)]
    pairs = [(each["input_ids"], each["attention_mask"] == 0) for each in batches]
    return [
        ((ids.masked_fill(mask, padding_id), mask), (ids % 5).masked_fill(mask, padding_id % 5)) for ids, mask in pairs
    ]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_what_the_padding_holds_changes_nothing(precision, simulated):
    # A scale that is found at run time spans the padding too.
    simulated.dynamic_scales = False
    model = Tagger().eval()
    with torch.no_grad():
        model.table.weight[1] *= 50
    request = {"task": "classify", "keep": "flops=70%", "precision": precision, "options": {"samples": 64}}
    first, second = (
        prunelab.prune(model, tagged(padding_id), test=tagged(padding_id), **request) for padding_id in (0, 1)
    )
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), atol=1e-4, rtol=1e-3)
    assert (first.fidelity, first.pruned.accuracy) == (pytest.approx(second.fidelity, rel=1e-2), second.pruned.accuracy)


def test_tokens_are_scored_as_scikit_learn_does():
    model, data = Tagger().eval(), tagged(0)
    true, predicted = (
        torch.cat(each) for each in zip(*((y[~m], model(x, m).argmax(2)[~m]) for (x, m), y in data), strict=True)
    )
    found = prunelab.evaluate(model, data, task="classify")
    assert found.accuracy == pytest.approx(accuracy_score(true, predicted))
    assert found.figures["mean_iou"] == pytest.approx(jaccard_score(true, predicted, average="macro"))


class InWorkers(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, row):
        assert get_worker_info() is not None
        return torch.full((3 + row % 7,), 5 + row % 20)


def padded(rows):
    ids = pad_sequence(rows, batch_first=True)
    return {"ids": ids, "padding": ids == 0}


@pytest.mark.slow
def test_a_loader_is_read_by_its_own_workers_and_collate_function():
    loader = DataLoader(InWorkers(), 16, shuffle=True, num_workers=1, collate_fn=padded)
    result = prunelab.prune(Tagger().eval(), loader, keep="flops=80%", steps=3)
    assert (result.steps, result.fidelity["output"] < 0.2) == (3, True)


@pytest.mark.slow
def test_images_of_several_sizes_and_their_psnr(tmp_path):
    clean = [smooth_images(12, *size) for size in ((8, 8), (8, 12), (16, 10), (12, 12), (4, 4))]
    data, model = [(each + 0.1 * torch.randn_like(each), each) for each in clean], UNet(1, 8).eval()
    result = prunelab.prune(model, data, test=data, keep="flops=60%")
    errors = torch.cat([(result.model(x) - y).square().mean((1, 2, 3)) for x, y in data])
    found = [result.pruned.figures[name] for name in ("psnr", "squared_error")]
    assert found == pytest.approx([-10 * errors.log10().mean().item(), errors.mean().item()])
    prunelab.export(result.artifact, tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert session.get_inputs()[0].shape[:2] == ["batch", 1]
    for noisy, _ in data:
        torch.testing.assert_close(
            torch.from_numpy(session.run(None, {"image": noisy.numpy()})[0]), result.model(noisy)
        )


@pytest.mark.slow
def test_an_export_that_is_right_at_one_size_only_takes_no_other(tmp_path, capsys):
    model = Net(lambda m, x: m.layer(x) * (2 if x.shape[2] > 8 else 1), layer=nn.Conv2d(1, 2, 1))
    prunelab.export(model, tmp_path / "a.onnx", input_shape=[1, 8, 8])
    assert onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()[0].shape == ["batch", 1, 8, 8]
    assert "Only the batch's size is free" in capsys.readouterr().err


@pytest.mark.slow
def test_an_ignored_output_is_named_and_measured(capsys):
    data = blobs((3,))
    model = Net(
        lambda m, x: {"logits": m.scores(x), "points": m.points(x)},
        scores=fitted(nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 4)), data),
        points=nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 2)),
    )
    result = prunelab.prune(model, data, task="classify", keep="params=50%")
    assert "ignores the outputs points" in capsys.readouterr().err
    assert result.fidelity["logits"] < result.fidelity["points"]
    assert result.pruned.accuracy == pytest.approx(
        prunelab.prune(model, data, keep="params=90%").pruned.accuracy, abs=0.05
    )


def test_a_detector_that_filters_its_boxes_is_told_what_to_pass():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

    whole = fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None, num_classes=2)
    own = Net(lambda m, x: [{"boxes": each[each > 0]} for each in m.trunk(x)], trunk=nn.Conv2d(3, 4, 1))
    for model, part in ((whole, "`backbone`"), (own, "`trunk`")):
        with pytest.raises(PrunelabError, match=f"filters its own boxes.*{part}"):
            prunelab.prune(model, torch.rand(9, 3, 8, 8), keep="flops=50%")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "emebd"}, "Did you mean 'embed'"),
        ({"metric": lambda model: "high"}, "metric failed"),
        ({"robustness": "fgsm"}, "needs a classifier"),
    ],
)
def test_a_mistake_is_refused(settings, message):
    with pytest.raises(PrunelabError, match=message):
        prunelab.prune(TwoByTwo(), ((A, B),), keep="params=50%", **settings)


def test_a_stored_signature_cannot_ask_for_huge_inputs(tmp_path):
    result = prunelab.prune(TwoByTwo(), ((A, B),), keep="params=90%", method="magnitude")
    manifest = json.loads((file := result.save(tmp_path / "a") / "prunelab.json").read_text())
    manifest["signature"]["tensors"]["a"]["shape"] = [2**20, 2**20]
    file.write_text(json.dumps(manifest))
    with pytest.raises(PrunelabError, match="at most 134,217,728 values"):
        prunelab.load(tmp_path / "a", base=TwoByTwo())
