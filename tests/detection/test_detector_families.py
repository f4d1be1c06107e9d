"""Each family of detectors, from its configuration: the budget, the masked twin, the artifact and the exports."""

import copy

import onnxruntime
import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from torchvision.models import detection

import prunelab
from prunelab import Batch, PrunelabError
from prunelab.libraries.registry import library_of, unfiltered
from prunelab.structure.modules.running import outputs_of
from tests.boxes import lively, photos, random_yolo, write_coco
from tests.masked_twin import twin_error

pytestmark = pytest.mark.slow
YOLOS = ["yolov8n", "yolo11n", "yolo26n"]


def of_torchvision(build, **settings):
    model = build(weights_backbone=None, num_classes=3, score_thresh=0.01, **settings)
    library_of(model).set_input_size(model, (96, 96))
    return lively(model, lambda each: unfiltered(each)(photos(16, 96, 96)))


def rt_detr():
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32, 48, 64], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    sizes = {"encoder_hidden_dim": 32, "d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_queries": 10}
    sizes |= {"encoder_in_channels": [32, 48, 64], "decoder_in_channels": [32] * 3, "decoder_layers": 2}
    config = transformers.RTDetrConfig(backbone_config=backbone, num_labels=2, initializer_range=0.2, **sizes)
    return lively(transformers.RTDetrForObjectDetection(config), lambda model: model(photos(16)))


def detr(widths=(16, 32)):
    backbone = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[*widths], depths=[1, 1], layer_type="basic")
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 2}
    config = transformers.DetrConfig(backbone_config=backbone, id2label={0: "green", 1: "red"}, num_queries=8, **sizes)
    return transformers.DetrForObjectDetection(config).eval()


FAMILIES = {name: lambda name=name: random_yolo(name).model for name in YOLOS} | {
    "SSDlite": lambda: of_torchvision(detection.ssdlite320_mobilenet_v3_large),
    "RetinaNet": lambda: of_torchvision(detection.retinanet_resnet50_fpn),
    "RT-DETR": rt_detr,
}


def images_for(name):
    return photos(24, 96, 96) if name in ("SSDlite", "RetinaNet") else photos(24)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_matches_its_masked_twin(name):
    model, images = FAMILIES[name](), images_for(name)
    result = prunelab.prune(model, images, method="magnitude", keep="flops=60%")
    assert (result.task, 0.5 < result.pruned.flops / result.original.flops <= 0.6) == ("detect", True)
    (edit,) = result.artifact.manifest.edits
    key = "pixel_values" if name == "RT-DETR" else "images"
    assert twin_error(unfiltered(model), unfiltered(result.model), edit, {key: images[:3]}) < 1e-3


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_it_meets_the_budget_stays_whole_reloads_and_exports(name, tmp_path):
    model, images = FAMILIES[name](), images_for(name)
    before = copy.deepcopy(model.state_dict())
    # auto takes minutes for a ResNet-50.
    method = {"method": "magnitude"} if name == "RetinaNet" else {"options": {"samples": 16}}
    result = prunelab.prune(model, images, keep="flops=60%", **method)
    assert result.pruned.flops <= 0.6 * result.original.flops
    torch.testing.assert_close(model.state_dict(), before)

    loaded = prunelab.load(result.save(tmp_path / "a"))
    assert type(loaded.model) is type(result.model) is type(model)
    torch.testing.assert_close(tree_leaves(loaded.model(images[:2])), tree_leaves(result.model(images[:2])))

    prunelab.export(loaded, tmp_path / "a.onnx")
    session, expected = (
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
        outputs_of(unfiltered(result.model), images[:3]),
    )
    found = session.run(list(expected), {session.get_inputs()[0].name: images[:3].numpy()})
    for actual, wanted in zip(found, expected.values(), strict=True):
        assert (torch.from_numpy(actual) - wanted).abs().max() <= 1e-3 * wanted.abs().max()

    if name in YOLOS:
        from ultralytics import YOLO

        prunelab.export(loaded, tmp_path / "a.pt")
        own = onnxruntime.InferenceSession(YOLO(tmp_path / "a.pt").export(format="onnx", simplify=False))
        (actual,) = own.run(None, {"images": images[:1].numpy()})
        torch.testing.assert_close(torch.from_numpy(actual), expected["output0"][:1], atol=0.02, rtol=1e-3)


@pytest.mark.parametrize(
    "build", [detection.ssdlite320_mobilenet_v3_large, detection.retinanet_resnet50_fpn, detection.fcos_resnet50_fpn]
)
@torch.no_grad()
def test_boxes_are_filtered_as_torchvision_does(build):
    model, images = of_torchvision(build, topk_candidates=10_000), photos(2, 96, 96)
    head = model.head.classification_head
    for layer in (each for each in head.modules() if isinstance(each, torch.nn.Conv2d) and each.bias is not None):
        layer.weight.normal_(0, 0.03)
    found = library_of(model).task(model).filtered(outputs_of(unfiltered(model), images), Batch((images,)))
    for own, expected in zip(found, model(images), strict=True):
        # RetinaNet and FCOS have an output for the background, which training silences.
        kept = (expected["labels"] > 0).nonzero()[:10, 0]
        assert own.classes[:10].tolist() == expected["labels"][kept].tolist()
        torch.testing.assert_close(own.corners[:10], expected["boxes"][kept], atol=1e-3, rtol=0)


def test_a_torchvision_detector_by_name_takes_its_size_from_the_options_and_its_classes_from_the_weights(tmp_path):
    model = of_torchvision(detection.ssdlite320_mobilenet_v3_large)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    data = write_coco(tmp_path / "coco", (12, 4, 4))
    name = "torchvision:ssdlite320_mobilenet_v3_large"
    opened = prunelab.load_model(name, data, weights=tmp_path / "weights.pt", input_shape=[96, 128])
    result = prunelab.prune(opened, data, method="magnitude", keep="flops=80%")
    assert list(result.original.map_by_class) == ["red", "green"]
    for each in (result.model, prunelab.load(result.save(tmp_path / "a")).model):
        assert each.transform([torch.rand(3, 40, 40)])[0].tensors.shape[1:] == (3, 96, 128)


def test_a_hugging_face_detector_gets_whole_images_from_its_processor_and_classes_by_name(tmp_path):
    detr().save_pretrained(tmp_path / "detr")
    transformers.DetrImageProcessor(size={"shortest_edge": 48, "longest_edge": 80}).save_pretrained(tmp_path / "detr")
    data = write_coco(tmp_path / "coco", (12, 4, 4))
    result = prunelab.prune(f"hf:{tmp_path / 'detr'}", data, keep="flops=97%", stock=True, steps=2)
    preprocessing = result.artifact.preprocessing
    assert (preprocessing.shape, preprocessing.crop_mode) == ((3, 48, 64), "squash")
    assert (list(result.pruned.map_by_class), list(result.pruned.figures)) == (["green", "red"], ["map", "map50"])
    prunelab.export(result.artifact, tmp_path / "out", format="transformers")
    assert transformers.AutoImageProcessor.from_pretrained(tmp_path / "out").size["width"] == 64


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo11n-pose", "yolo11n-obb", "yolo11n-cls"])
def test_other_heads_are_refused_by_name(name):
    from ultralytics import YOLO

    with pytest.raises(PrunelabError, match=r"ends in (Segment|Pose|OBB|Classify)"):
        prunelab.prune(YOLO(f"{name}.yaml"), photos(9), keep="flops=50%")


def transformer_of(model):
    return {key: value for key, value in model.state_dict().items() if not key.startswith("model.backbone")}


def test_detr_loses_only_its_backbones_channels_until_the_budget_needs_more():
    model, images = detr(widths=(96, 128)), photos(24)
    whole = transformer_of(model)
    mild = prunelab.prune(model, images, keep="flops=60%", steps=0)
    assert mild.pruned.flops <= 0.6 * mild.original.flops
    kept = transformer_of(mild.model)
    for key in (key for key in whole if "input_projection" not in key):
        assert torch.equal(kept[key], whole[key]), key

    # The transformer alone has more parameters than this allows.
    count = sum(each.numel() for each in whole.values()) * 9 // 10
    tight = prunelab.prune(model, images, keep=f"params={count}", steps=0)
    assert tight.pruned.params <= count


@pytest.mark.parametrize("size", [4, 16])
def test_a_detector_with_queries_takes_a_lower_rate_in_small_batches(size):
    result = prunelab.prune(detr(), photos(24), keep="flops=80%", steps=1, training={"batch_size": size})
    assert result.artifact.manifest.provenance[-1]["training"]["lr"] == pytest.approx(1e-4 * size / 64)
