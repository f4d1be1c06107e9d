import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

import prunelab
from prunelab import ArrayPreprocessing
from prunelab.data import Feed, as_data
from prunelab.evaluation.robustness import corruptions
from prunelab.evaluation.robustness.attacks import Attack, ValidRange
from prunelab.evaluation.robustness.corruptions import CORRUPTIONS
from tests.networks import Net

SCALING = ArrayPreprocessing(mean=[0.5, 0.4, 0.3], std=[0.2, 0.25, 0.5])


def feed_of(inputs, labels, preprocessing=SCALING):
    return Feed(as_data((inputs, labels)).main, preprocessing, torch.device("cpu"))


def pixels(count=40, side=6):
    images = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
    images[:, :, 0], images[:, :, 1] = 0, 255
    return images, torch.arange(count) % 3


def test_fgsm_is_the_textbook_attack_on_pixels_before_normalisation():
    images, labels = pixels()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3))
    x = (images / 255).requires_grad_()
    cross_entropy(model(SCALING(x)), labels).backward()
    expected = SCALING((x + 8 / 255 * x.grad.sign()).clamp(0, 1))
    attack = Attack(ValidRange.of(feed_of(images, labels), images=True), 8 / 255)
    torch.testing.assert_close(attack.perturbed(model, SCALING(images), labels, None), expected)
    found = prunelab.evaluate(model, (images, labels), preprocessing=SCALING, robustness="fgsm")
    assert found.robustness == {"fgsm": pytest.approx(float((model(expected).argmax(1) == labels).float().mean()))}


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("attack", ["fgsm", "pgd"])
def test_a_linear_model_loses_the_samples_whose_margin_is_under_epsilon_times_its_l1_norm(attack, scale):
    x = 0.25 + 0.5 * torch.rand(300, 1, 2, 2)
    model, direction = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False)), torch.tensor([1.0, -2.0, 3.0, -2.0])
    model[1].weight.data = scale * torch.stack([torch.zeros(4), direction])
    margins = x.flatten(1) @ direction
    found = prunelab.evaluate(model, (x, margins > 0), robustness=[attack], robustness_options={"epsilon": "10/255"})
    assert found.accuracy == 1
    assert found.robustness[attack] == pytest.approx(float((margins.abs() > 8 * 10 / 255).float().mean()))


def test_pgd_stays_in_the_ball_and_in_each_features_range_and_beats_fgsm():
    x = torch.rand(200, 3) * torch.tensor([1.0, 1000.0, 0.0]) + torch.tensor([0.0, -300.0, 7.0])
    model = Net(
        lambda m, x: m.b(m.a(x / torch.tensor([1, 1000, 7])).mul(25).sin()), a=nn.Linear(3, 30), b=nn.Linear(30, 3)
    )
    labels = model(x).argmax(1)
    valid = ValidRange.of(feed_of(x, labels, ArrayPreprocessing()), images=False)
    pgd, fgsm = (Attack(valid, 0.2, steps).perturbed(model, x, labels, torch.Generator()) for steps in (10, None))
    reach = (pgd - x).abs().amax(0)
    torch.testing.assert_close(reach, 0.2 * (x.amax(0) - x.amin(0)))
    assert (pgd >= x.amin(0)).all()
    assert (pgd <= x.amax(0)).all()
    assert cross_entropy(model(pgd), labels) > cross_entropy(model(fgsm), labels) > cross_entropy(model(x), labels)


def brightness_classifier():
    """Class 1 for bright images."""
    return Net(lambda m, x: torch.stack([m.zero(x.mean((2, 3)))[:, 0] * 0, x.mean((1, 2, 3))], 1), zero=nn.Linear(3, 1))


def evaluate_brightness(**settings):
    labels = torch.arange(20) % 2
    images = (255 * labels).byte().view(-1, 1, 1, 1).expand(-1, 3, 8, 8)
    scaling = ArrayPreprocessing(mean=[0.5], std=[1], crop=0.5)
    return prunelab.evaluate(brightness_classifier(), (images, labels), preprocessing=scaling, **settings)


def wrong_images(corruption, severity):
    return (CORRUPTIONS.index(corruption) + 3 * severity) % 20


@pytest.fixture
def cifar_c(tmp_path):
    labels = np.arange(20) % 2
    np.save(tmp_path / "labels.npy", np.tile(labels, 5).astype(np.uint8))
    for name in CORRUPTIONS:
        bright = np.concatenate([labels ^ (np.arange(20) < wrong_images(name, s)) for s in range(1, 6)])
        np.save(
            tmp_path / f"{name}.npy", np.broadcast_to(255 * bright[:, None, None, None], (100, 8, 8, 3)).astype("u1")
        )
    np.save(tmp_path / "speckle_noise.npy", np.zeros((100, 8, 8, 3), np.uint8))
    return tmp_path


@pytest.mark.parametrize(("options", "severity"), [({}, 4), ({"severity": 1}, 1)])
def test_cifar_c_is_the_mean_of_the_15_at_one_severity_and_counts_once(cifar_c, options, severity):
    found = evaluate_brightness(robustness=[f"cifar-c={cifar_c}", "fgsm"], robustness_options=options)
    expected = {name: 1 - wrong_images(name, severity) / 20 for name in CORRUPTIONS}
    assert found.by_corruption == {"cifar-c": pytest.approx(expected)}
    assert found.robustness == pytest.approx({"cifar-c": np.mean([*expected.values()]), "fgsm": 1})
    assert found.mean_robust_accuracy == pytest.approx((np.mean([*expected.values()]) + 1) / 2)


def test_cifar_c_is_not_loaded_whole(tmp_path):
    np.save(tmp_path / "labels.npy", np.arange(100_000) % 2)
    for name in CORRUPTIONS:
        np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", np.uint8, (500_000, 8, 8, 3))
    tracemalloc.start()
    evaluate_brightness(robustness=f"cifar-c={tmp_path}", limit=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 8 * 8 * 3


def test_imagenet_c_takes_severity_5_and_does_not_crop_again(tmp_path):
    for name in CORRUPTIONS:
        for severity, label in ((5, "dark"), (5, "light"), (4, "dark")):
            image = np.full((8, 8, 3), 255 * ((label == "light") == (severity == 5) != (name == "fog")), np.uint8)
            image[2:6, 2:6] = 255 - image[2:6, 2:6]
            (folder := tmp_path / name / str(severity) / label).mkdir(parents=True)
            Image.fromarray(image).save(folder / "a.JPEG", "png")
    found = evaluate_brightness(robustness=f"imagenet-c={tmp_path}").by_corruption["imagenet-c"]
    assert found.pop("fog") < 1
    assert found == {name: 1.0 for name in CORRUPTIONS if name != "fog"}


def test_shift_reads_cifar_10_2_and_10_1(tmp_path):
    images = np.full((10, 8, 8, 3), 255, np.uint8)
    np.savez(tmp_path / "cifar102_test.npz", images=images, labels=np.arange(10) > 2, notes=np.array([{}], object))
    np.save(tmp_path / "v6_data.npy", images)
    np.save(tmp_path / "v6_labels.npy", np.arange(10) > 5)
    found = evaluate_brightness(
        robustness=[f"shift={tmp_path}/{name}" for name in ("cifar102_test.npz", "v6_data.npy")]
    )
    assert found.robustness == {"shift:cifar102_test.npz": 0.7, "shift:v6_data.npy": 0.4}


@pytest.mark.slow
def test_generated_corruptions_depend_only_on_the_image_and_the_seed():
    store = as_data(pixels(4, 32)).main.store

    def read(name, rows, seed):
        corruptions._cached.cache_clear()
        return corruptions.CorruptedStore(store, name, 3, seed).read(torch.tensor(rows), SCALING)

    for name in CORRUPTIONS:
        both = read(name, [0, 1], 0)
        assert both[1].equal(read(name, [1], 0)[0])
        assert not both.equal(store.inputs[:2])
    assert not read("glass_blur", [0], 0).equal(read("glass_blur", [0], 1))
    expected = corruptions.library().corrupt(store.inputs[0].permute(1, 2, 0).numpy(), 3, "contrast")
    np.testing.assert_equal(read("contrast", [0], 0)[0].permute(1, 2, 0).numpy(), expected)


@pytest.mark.slow
def test_the_command_gives_each_change_and_the_mean(cli, digits_resnet, tmp_path):
    pruned = prunelab.prune(digits_resnet, "digits", method="first-blocks", keep="flops=70%").save(tmp_path / "p")
    command = "evaluate", pruned, "--against", digits_resnet, "--data", "digits", "--limit", 40
    flags = "--robustness", "corruptions", "--robustness", "fgsm", "--epsilon", "16/255", "--corruption-limit", 10
    found = cli.json(*command, *flags)
    before, after = found["original"]["robustness"], found["pruned"]["robustness"]
    assert found["delta_robustness_pp"] == pytest.approx(
        {n: 100 * (after[n] - before[n]) for n in ("corruptions", "fgsm")}
    )
    assert before["fgsm"] < found["original"]["accuracy"]
    assert list(found["pruned"]["by_corruption"]["corruptions"]) == list(CORRUPTIONS)
    assert "jpeg_compression" in cli(*command, *flags).stdout
    assert "robustness" not in cli.json(*command)["pruned"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--robustness fgms", "Did you mean 'fgsm'"),
        ("--robustness cifar-c", "Write cifar-c=PATH"),
        ("--robustness cifar-c=nowhere", "no folder nowhere"),
        ("--robustness imagenet-c=.", "lacks gaussian_noise/5"),
        ("--robustness shift=nowhere.npz", "no data at nowhere.npz"),
        ("--robustness fgsm --epsilon 8", "Write 8/255"),
        ("--epsilon 0.1", "no effect without --robustness"),
    ],
)
def test_refusals(cli, digits_resnet, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli.refusal("evaluate", digits_resnet, "--data", "digits", *flags.split())


def test_one_missing_corruption_is_refused(cifar_c):
    (cifar_c / "frost.npy").unlink()
    with pytest.raises(prunelab.PrunelabError, match=r"lacks frost\.npy"):
        evaluate_brightness(robustness=f"cifar-c={cifar_c}")


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(prunelab.PrunelabError, match=r'pip install "imagecorruptions-imaug>=[\d.]+"$'):
        evaluate_brightness(robustness="corruptions")
