"""Every method, every task and every command that takes a device, each as a function of the device.

A flow returns a figure from 0 to 1 that devices should agree on: an accuracy, or else an error of the outputs.
"""

import tempfile
from functools import cache, partial
from pathlib import Path

import torch

import prunelab
from prunelab.methods import METHODS
from prunelab.tasks.registry import TASKS
from tests import any_models, boxes, decoders, networks
from tests.flows import write_flows

TRAIN, TEST = networks.digit_tensors()
QUIET = {"quiet": True}


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def new_path(name):
    return Path(tempfile.mkdtemp(dir=scratch().name)) / name


@cache
def originals():
    """Trained once, on the CPU, so that every device starts from the same weights."""
    torch.manual_seed(0)
    images = any_models.smooth_images(200, 8, 8)
    masks, tints = (2.999 * images[:, 0]).long(), networks.tinted(side=24)
    table = write_flows(new_path("flows.csv"), 3000)
    on_cpu = {"device": "cpu", **QUIET}
    return {
        "resnet": prunelab.train(networks.small_resnet(), TRAIN, steps=80, training={"lr": 0.03}, **on_cpu).model,
        "mlp": prunelab.train("mlp:32,32", TRAIN, steps=100, **on_cpu).artifact,
        "unet": (networks.fitted(any_models.UNet(width=8), (images, masks)), images, masks),
        "vit": (networks.fitted(networks.small_vit(depth=2), tints, steps=30), tints),
        "tints": (networks.fitted(networks.two_convolutions(16), tints, steps=20), tints),
        "texts": f"hf:{any_models.review_model(new_path('reviews'), layers=2)}",
        "decoder": decoders.tuned(),
        "detector": (prunelab.train("mlp:32,16", table, steps=200, **on_cpu).artifact, table),
    }


def figure(result):
    return result.pruned.accuracy if result.pruned.accuracy is not None else max(result.fidelity.values())


def classifier(device, steps, model="resnet", **settings):
    settings = {"steps": steps, "test": TEST, "train_limit": 8 * steps + 32} | settings
    return figure(prunelab.prune(originals()[model], TRAIN, device=device, **settings, **QUIET))


def method(name, device, steps):
    keep = "weights=60%" if "weights" in METHODS[name].budgets else "flops=60%"
    options = {"samples": 8} if name == "obd" else {}
    return classifier(device, steps, "mlp" if name == "fresh" else "resnet", method=name, keep=keep, options=options)


def generating(device, steps):
    settings = {"keep": "params=30%", "steps": steps, "target": "transformers", "preprocessing": decoders.tokenizer()}
    result = prunelab.prune(originals()["decoder"], decoders.TRAIN, limit=16, device=device, **settings, **QUIET)
    return result.pruned.figures["token_accuracy"]


def task(name, device, steps):
    model, images, masks = originals()["unet"]
    parts = slice(160), slice(160, None)
    data, test = ((images[part], masks[part]) if name == "classify" else images[part] for part in parts)
    settings = {"keep": "flops=50%", "round_to": 1, "steps": steps, "task": name}
    return figure(prunelab.prune(model, data, test=test, device=device, **settings, **QUIET))


def detecting(device, steps):
    torch.manual_seed(0)
    settings = {"keep": "flops=30%", "round_to": 1, "steps": steps, "task": "detect", "options": {"resize": True}}
    result = prunelab.prune(boxes.DenseDetector().eval(), boxes.photos(60, 32, 32), device=device, **settings, **QUIET)
    return result.likeness["map_agreement"]


def images(name, device, steps, **settings):
    model, data = originals()[name]
    return figure(prunelab.prune(model, data, steps=steps, round_to=1, device=device, **settings, **QUIET))


def texts(device, steps, **settings):
    settings |= {"keep": "flops=70%", "task": "embed", "steps": steps}
    return figure(prunelab.prune(originals()["texts"], any_models.reviews(120)[0], device=device, **settings, **QUIET))


def two_inputs(device, steps):
    torch.manual_seed(0)
    model, data = any_models.TwoByTwo().eval(), {"a": torch.randn(300, 3), "b": torch.randn(300, 2)}
    return figure(prunelab.prune(model, data, keep="params=60%", steps=steps, device=device, **QUIET))


def detector(device, steps):
    model, table = originals()["detector"]
    settings = {"keep": "flash=4KB", "precision": "int8", "false_alarms": "5%", "unfamiliar": "5%", "baselines": "tree"}
    result = prunelab.prune(model, table, steps=steps, device=device, **settings, **QUIET)
    assert len(list(prunelab.predict(result.artifact, table, device=device))) == 3000
    return figure(result)


def training(device, steps):
    settings = {"steps": 4 * steps, "training": {"augment": "crop,flip"}, "history": True}
    result = prunelab.train("resnet20", "digits", limit=200, train_limit=256, device=device, **settings, **QUIET)
    prunelab.export(result.artifact, new_path("model.onnx"), **QUIET)
    prunelab.inspect(result.artifact, "digits", device=device, **QUIET)
    return result.measurement.accuracy


def evaluation(device, steps):
    model = prunelab.prune(originals()["resnet"], TRAIN, test=TEST, keep="flops=70%", device=device, **QUIET).artifact
    reopened = prunelab.load(model.save(new_path("small")), networks.small_resnet())
    settings = {"against": originals()["resnet"], "robustness": ["fgsm", "pgd"], "latency": True, "limit": 64}
    quick = {"latency_options": {"seconds": 0.01}}
    return figure(prunelab.evaluate(reopened, TEST, device=device, **settings, **quick, **QUIET))


def frontier(device, steps):
    settings = {"points": 2, "steps": steps, "options": {"samples": 64}, "latency_options": {"seconds": 0.01}}
    found = prunelab.frontier(*originals()["tints"], device=device, **settings, **QUIET)
    return max(figure(point.result) for point in found.baselines + found.points)


FLOWS = {
    **{name: partial(method, name) for name in METHODS},
    **{f"task {name}": partial(task, name) for name in TASKS},
    "task generate": generating,
    "task detect": detecting,
    "repair": partial(classifier, method="magnitude", keep="flops=60%", repair=True, recovery="distill"),
    "tofd": partial(classifier, method="magnitude", keep="flops=60%", recovery="tofd"),
    "int8": partial(classifier, keep="flops=70%", precision="int8"),
    "latency": partial(classifier, model="mlp", keep="latency=5ms", latency_options={"seconds": 0.01}),
    "max-drop": partial(classifier, model="mlp", max_drop=5),
    "resize and low rank": partial(images, "tints", keep="flops=20%", options={"resize": True, "low_rank": True}),
    "merged tokens": partial(images, "vit", keep="flops=60%", options={"merge_tokens": True, "resize": True}),
    "texts": texts,
    "texts in int8": partial(texts, precision="int8"),
    "two inputs": two_inputs,
    "detector": detector,
    "train, export and inspect": training,
    "evaluate": evaluation,
    "frontier": frontier,
}
