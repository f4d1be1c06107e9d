"""A Hugging Face model gets the pixels that its own processor gives."""

import json
import shutil
import socket
import tempfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import prunelab
from prunelab import ArrayPreprocessing, PrunelabError
from prunelab.data import Feed, Samples
from prunelab.data.image_files import FolderStore
from prunelab.evaluation.robustness.attacks import ValidRange
from prunelab.libraries.processors import image_fields

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((150, 100))
SIZES = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
# The families of classifiers, which must not be among the refused.
USUAL = "Beit Bit CLIP ConvNext DINOv3ViT DeiT EfficientNet Levit MobileNetV2 MobileViT PoolFormer Segformer Siglip ViT"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(20):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        PHOTO.rotate(18 * number).save(root / "ab"[number % 2] / f"{number}.png")
    return root


def published(folder, processor):
    """Save a small ResNet with the processor, and return its name."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label={0: "a", 1: "b"})
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    if processor:
        processor.save_pretrained(folder)
    return f"hf:{folder}"


def fed(preprocessing, photos, file="a/0.png"):
    samples = Samples.of(FolderStore(photos, [file]), torch.zeros(1))
    return Feed(samples, preprocessing, torch.device("cpu"))


def as_opened(processor):
    """Return what transformers opens in its place, which in 5.2 is the twin that resizes with torchvision."""
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return transformers.AutoImageProcessor.from_pretrained(folder)


def own_values(processor, image=PHOTO):
    return processor(image, return_tensors="pt")["pixel_values"]


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted.float(), rtol=0, atol=2e-5 * float(wanted.abs().max()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_processor_gives_its_own_pixels_or_is_refused_by_name(photos, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))
    same, refused = [], {}
    for name in dir(transformers):
        if not name.endswith(("ImageProcessor", "ImageProcessorPil", "ImageProcessorFast")):
            continue
        try:
            processor = getattr(transformers, name)()
        except (OSError, TypeError, AttributeError, ImportError):
            continue
        try:
            preprocessing = ArrayPreprocessing(**image_fields(processor, None))
            found = fed(preprocessing, photos).example(1)
        except PrunelabError as error:
            refused[name] = str(error)
            continue
        processor.apply_ocr = False
        assert_same(found, own_values(processor))
        same.append(name)
    print(f"{len(same)} give the same pixels, and {len(refused)} are refused.")
    assert [name for name, message in refused.items() if name not in message] == []
    assert {f"{family}ImageProcessor" for family in USUAL.split()} <= set(same)


@pytest.mark.parametrize(
    ("side", "fails_on"), [(41, lambda image: image.width == 448), (43, lambda image: image.height == 512)]
)
def test_a_processor_that_fails_on_some_images_is_refused_and_not_used_unscaled(photos, monkeypatch, side, fails_on):
    processor = transformers.ViTImageProcessor(size={"height": side, "width": side})
    call = type(processor).__call__
    monkeypatch.setattr(
        type(processor), "__call__", lambda own, x, **more: 1 / 0 if fails_on(x) else call(own, x, **more)
    )
    with pytest.raises(PrunelabError, match=r"ViTImageProcessor\w* fails on an image"):
        fed(ArrayPreprocessing(**image_fields(processor, None)), photos).example(1)


@pytest.mark.parametrize("family", ["CLIP", "MobileViT"])
def test_files_and_arrays_get_the_processors_pixels_after_saving(family, photos, tmp_path):
    processor = as_opened(getattr(transformers, f"{family}ImageProcessor")(**SIZES))
    folder = prunelab.load_model(published(tmp_path / "hub", processor), photos).save(tmp_path / "a")
    preprocessing = prunelab.load(folder).preprocessing
    assert_same(fed(preprocessing, photos).cached().example(1), own_values(processor))
    assert_same(preprocessing(torch.from_numpy(np.array(PHOTO)).permute(2, 0, 1)[None]), own_values(processor))


def test_settings_that_are_nested_or_left_at_their_defaults_count(photos, tmp_path):
    name = published(tmp_path, None)
    nested = {"image_processor": {"image_processor_type": "CLIPImageProcessor", **SIZES}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    found = fed(prunelab.load_model(name).preprocessing, photos).example(1)
    assert_same(found, own_values(as_opened(transformers.CLIPImageProcessor(**SIZES))))


def test_a_processor_can_be_given_with_a_bare_model(photos, tmp_path):
    processor = transformers.MobileViTImageProcessor(**SIZES)
    published(tmp_path, None)
    model = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    result = prunelab.train(model, photos, preprocessing=processor, steps=0)
    assert_same(fed(result.artifact.preprocessing, photos).example(1), own_values(processor))


@pytest.mark.slow
@pytest.mark.parametrize("int8", [False, True])
def test_an_export_takes_rgb_in_0_to_1_and_says_how_to_resize(int8, photos, tmp_path):
    import onnxruntime

    processor = transformers.MobileViTImageProcessor(**SIZES)
    opened = prunelab.load_model(published(tmp_path / "hub", processor), photos)
    red = Image.merge("RGB", [PHOTO.getchannel("R"), *[PHOTO.getchannel("G").point(lambda value: value // 4)] * 2])
    # int8 clips what lies far outside the inputs that it was calibrated on, so some of those are red too.
    data = shutil.copytree(photos, tmp_path / "photos")
    for number in range(1, 5):
        red.rotate(72 * number).save(data / "ab"[number % 2] / f"red{number}.png")
    prunelab.export(opened, tmp_path / "a.onnx", data=data, int8=int8)
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    stored = session.get_modelmeta().custom_metadata_map
    said = {key: json.loads(stored[key]) for key in ("input_shape", "crop", "crop_mode", "image_processor")}
    assert (said["input_shape"], said["crop"], said["crop_mode"]) == ([3, 32, 32], 0.8, "center")
    unscaled = transformers.MobileViTImageProcessor(**said["image_processor"], do_flip_channel_order=False)
    (found,) = session.run(["logits"], {"pixel_values": own_values(unscaled, red).numpy()})
    with torch.no_grad():
        wanted, swapped = (opened.model(own_values(each, red)).logits.numpy() for each in (processor, unscaled))
    assert np.abs(found - wanted).max() < (0.2 if int8 else 1e-3) * np.abs(swapped - wanted).max()


@pytest.mark.parametrize(
    ("family", "settings", "crop", "mode"),
    [
        ("ViT", {}, 1, "squash"),
        ("DeiT", {}, 224 / 256, "squash"),
        ("Levit", {}, 224 / 256, "center"),
        ("ConvNext", {"size": {"shortest_edge": 224}}, 224 / 256, "center"),
        ("Janus", {}, None, None),
    ],
)
def test_the_crop_that_an_export_names_is_the_processors(family, settings, crop, mode):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    said = ArrayPreprocessing(**image_fields(processor, None)).resizing()
    assert (said.get("crop"), said.get("crop_mode")) == (crop, mode)


def test_at_another_size_the_processor_is_called_for_that_size(photos, tmp_path):
    name = published(tmp_path, transformers.CLIPImageProcessor(**SIZES))
    halved = transformers.CLIPImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})
    halved = as_opened(halved)
    asked = fed(prunelab.load_model(name, input_shape=[16]).preprocessing, photos)
    cut = fed(prunelab.load_model(name).preprocessing, photos).at_shape((3, 16, 16))
    for feed in (asked, cut):
        assert_same(feed.example(1), own_values(halved))
    folder = prunelab.load_model(name, input_shape=[16]).save(tmp_path / "a")
    assert_same(own_values(transformers.AutoImageProcessor.from_pretrained(folder)), own_values(halved))


def test_a_processor_without_one_size_needs_one_named(photos, tmp_path):
    name = published(tmp_path, transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 200}))
    with pytest.raises(PrunelabError, match=r"DetrImageProcessor\w* gives each image a size of its own.*input_shape"):
        prunelab.load_model(name, photos)
    found = fed(prunelab.load_model(name, photos, input_shape=[32]).preprocessing, photos).example(1)
    wanted = own_values(as_opened(transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 100})))
    assert_same(found, wanted[..., 8:40])


def test_a_refused_processor_leaves_tensors_and_the_options(photos, tmp_path):
    name = published(tmp_path, transformers.Siglip2ImageProcessor())
    with pytest.raises(PrunelabError, match=r"Siglip2ImageProcessor\w* does not make one image"):
        prunelab.evaluate(name, photos)
    assert prunelab.evaluate(name, (torch.rand(10, 3, 8, 8), torch.arange(10) % 2)).samples
    assert prunelab.evaluate(prunelab.load_model(name, mean=[0], std=[1], input_shape=[8]), photos).samples


def test_attacks_and_crops_work_on_the_pixels(photos, tmp_path):
    processor = transformers.CLIPImageProcessor(**SIZES)
    feed = fed(prunelab.load_model(published(tmp_path, processor)).preprocessing, photos)
    black, white = (own_values(processor, Image.new("RGB", (9, 9), each))[0, :, :1, :1] for each in ("black", "white"))
    valid = ValidRange.of(feed, images=True)
    assert_same(torch.stack([valid.low, valid.high]), torch.stack([black, white]))
    cropped, _ = feed.take(torch.zeros(32, dtype=torch.long), "crop")
    assert_same(cropped.amin((0, 2, 3)), black.flatten())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"image_processor_type": "pipeline"}, "pipeline is not an image processor"),
        ({"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}, "Own is not an image proc"),
        ({"image_processor_type": "ViTImageProcessor", "size": {"height": 10**6, "width": 10**6}}, "is 8,192 pixels"),
    ],
)
def test_stored_settings_lead_nowhere(settings, message, photos):
    preprocessing = ArrayPreprocessing(shape=(3, 8, 8), mean=[0], std=[1], processor=json.dumps(settings))
    with pytest.raises(PrunelabError, match=message):
        fed(preprocessing, photos).example(1)
