import copy
import itertools
import json
import shutil
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import prunelab
from prunelab.cli import printing
from prunelab.methods.auto.allocation import Allocator, Choices
from prunelab.methods.auto.curves import Reader, curve_of
from tests import networks
from tests.c_models import Library, compiled
from tests.masked_twin import randomised
from tests.networks import digit_tensors, small_resnet
from tests.packets import packet_lines, write_lines
from tests.structure.test_architectures import ARCHITECTURES

TRAIN, TEST = digit_tensors()


@cache
def trained(name):
    torch.manual_seed(0)
    model = (
        small_resnet() if name == "resnet" else nn.Sequential(nn.Flatten(), *prunelab.load_model(name, TRAIN).model[1:])
    )
    return prunelab.train(
        model, TRAIN, test=TEST, steps=250, training={"lr": 0.03 if name == "resnet" else 0.003}
    ).model.eval()


def error(pruned, model, inputs=TEST[0]):
    with torch.no_grad():
        ours, theirs = (logits - logits.mean(1, keepdim=True) for logits in (pruned.eval()(inputs), model(inputs)))
    return float((ours - theirs).norm() / theirs.norm())


def test_a_curve_is_the_error_of_least_squares_on_the_channels_that_stay():
    x = torch.randn(200, 14).double() @ torch.randn(14, 14).double()
    weight, columns = torch.randn(5, 14).double(), torch.randperm(14)[:12].view(6, 2)
    curve = curve_of([(Reader(torch.linalg.inv(x.T @ x), weight, 0, 0), columns)], torch.zeros(6).double())

    def refitted(units):
        kept = np.setdiff1d(np.arange(14), columns[list(units)].ravel())
        return float(np.linalg.lstsq(x[:, kept], x @ weight.T)[1].sum())

    for count in range(1, 7):
        gone = curve.order[: count - 1].tolist()
        assert curve.losses[count] == pytest.approx(refitted(curve.order[:count].tolist()))
        assert curve.losses[count] == pytest.approx(min(refitted([*gone, unit]) for unit in set(range(6)) - set(gone)))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0.3, 0.9))
def test_the_allocation_is_within_budget_and_near_the_best_of_all_plans(seed, share):
    generator = np.random.RandomState(seed)
    losses = [np.append(np.cumsum(np.sort(generator.rand(8) * generator.rand() * 3))[::-1], 0) for _ in range(3)]

    def sizes(plans):
        """The last place is a block, which holds the one before it."""
        return {"flops": plans[..., 0] * (4 + plans[..., 1] + plans[..., 2] * plans[..., 3])}

    within = np.zeros((4, 4), bool)
    within[3, 2] = True
    levels = [*[np.arange(8, 0, -1)] * 3, np.array([1, 0])]
    choices = Choices([*losses, np.array([1.2 * losses[2][0], 0])], levels, within, [(np.array([3]), 1)], sizes)
    allocator, plans = Allocator(choices, {"flops": share * 160}), np.array(list(itertools.product(*levels)))
    fitting = np.sort(allocator.loss(plans[sizes(plans)["flops"] <= share * 160]))
    plan = allocator.solve()
    assert sizes(plan)["flops"] <= share * 160
    assert allocator.loss(plan) <= fitting[len(fitting) // 25]


def test_the_allocation_crosses_the_flat_part_of_a_staircase():
    """Of the first place, only four units together save anything. Its units are the cheaper to lose."""
    losses = [np.arange(8.0, -1, -1), 10 * np.arange(8.0, -1, -1)]

    def sizes(plans):
        return {"latency": 4 * np.ceil(plans[..., 0] / 4) + plans[..., 1]}

    choices = Choices(losses, [np.arange(8, 0, -1)] * 2, np.zeros((2, 2), bool), [], sizes)
    assert Allocator(choices, {"latency": 12}).solve().tolist() == [4, 8]


@pytest.mark.slow
def test_copies_of_channels_and_a_block_that_does_nothing_go_without_loss():
    model = copy.deepcopy(trained("resnet"))
    for block in model[3:7]:
        first, norm = block.branch[:2]
        for tensor in (first.weight, norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data[6:] = tensor.data[:6]
    for tensor in model[5].branch[3].parameters():
        tensor.data *= 0
    result = prunelab.prune(model, TRAIN, test=TEST, keep="flops=40%")
    assert result.method == "auto"
    assert result.details["rounds"] == [{"removed": "5"}]
    assert error(result.model, model) < 0.02


@pytest.mark.slow
def test_it_is_well_ahead_of_the_other_methods_without_a_step_and_reads_no_label():
    model, settings = copy.deepcopy(trained("resnet")), {"val": TEST, "test": TEST, "keep": "flops=45%"}
    ours = prunelab.prune(model, TRAIN, **settings)
    for method in ("thinet", "magnitude", "consensus"):
        assert error(ours.model, model) < 0.5 * error(
            prunelab.prune(model, TRAIN, method=method, **settings).model, model
        )
    for data in ((TRAIN[0], TRAIN[1].roll(7)), TRAIN[0]):
        again = prunelab.prune(model, data, **settings)
        assert all(a.equal(b) for a, b in zip(again.model.parameters(), ours.model.parameters(), strict=True))
    assert error(prunelab.prune(model, TRAIN, steps=150, **settings).model, model) < error(ours.model, model)


@pytest.mark.slow
def test_early_layers_that_are_fitted_on_fewer_batches_to_save_memory_do_nearly_as_well(monkeypatch):
    model = trained("resnet")
    whole = prunelab.prune(model, TRAIN, test=TEST, keep="flops=60%").model
    monkeypatch.setattr("prunelab.repair.refitting.MOST_BYTES", 300_000)
    thrifty = prunelab.prune(model, TRAIN, test=TEST, keep="flops=60%").model
    assert 0 < error(thrifty, whole) < 0.5 * error(whole, model)


@pytest.mark.parametrize("name", [*(name for name in ARCHITECTURES if name != "resnet18"), "inline"])
@pytest.mark.slow
def test_every_architecture_lands_on_the_budget_and_reloads(name, tmp_path):
    make, shape, _ = ARCHITECTURES.get(name, (networks.inline, (1, 8, 8), None))
    model, data = randomised(make()).eval(), networks.noise_data(shape, count=60)
    result = prunelab.prune(model, data, keep="flops=60%", round_to=1, steps=2, training={"batch_size": 4})
    assert 0.55 <= result.pruned.flops / result.original.flops <= 0.6
    assert result.model(data[0]).isfinite().all()
    assert prunelab.load(result.save(tmp_path / "a"), base=make()).model(data[0]).equal(result.model(data[0]))


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["few", "same", "dead", "constant"])
def test_awkward_calibration_gives_sound_weights(trouble, capsys):
    model, (inputs, labels) = copy.deepcopy(trained("resnet")), TRAIN
    if trouble == "dead":
        model[1].weight.data[:5], model[1].bias.data[:5] = 0, -1
        model[3].branch[1].weight.data[:], model[3].branch[1].bias.data[:] = 0, -1
    if trouble == "constant":
        model[4].branch[1].weight.data[:6], model[4].branch[1].bias.data[:6] = 1e-9, 50
    data = (inputs[:3].repeat(33, 1, 1, 1), labels[:99]) if trouble == "same" else TRAIN
    result = prunelab.prune(model, data, test=TEST, keep="flops=70%", train_limit=2 if trouble == "few" else 200)
    assert all(tensor.isfinite().all() for tensor in result.model.state_dict().values())
    assert error(result.model, model) < (1 if trouble in ("few", "same") else 0.01 if trouble == "constant" else 0.2)
    assert ("to calibrate on" in capsys.readouterr().err) == (trouble in ("few", "same"))


@pytest.mark.slow
def test_a_deep_mlp_loses_layers_and_the_inputs_that_it_does_not_need():
    inputs = torch.randn(3000, 40)
    labels = (inputs[:, 3] + inputs[:, 17] > 0).long() + 2 * (inputs[:, 29] > 0)
    model = prunelab.train("ids-small", (inputs, labels), epochs=6).model.eval()
    result = prunelab.prune(model, (inputs, labels), keep="params=150")
    assert len(result.details["removed_layers"]) >= 20
    assert {"3", "17", "29"} <= set(result.details["inputs_read"])
    assert result.delta_accuracy_pp > -4
    unread = inputs.clone()
    unread[:, np.setdiff1d(range(40), list(map(int, result.details["inputs_read"])))] = torch.nan
    assert result.model.eval()(unread).equal(result.model(inputs))


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packets")
    table = write_lines(folder / "t.csv", packet_lines({"Benign": 150, "Scan": 150, "Flood": 150}))
    data = prunelab.load_data(table, use="addresses")
    return prunelab.train("mlp:32,32", data, epochs=10).save(folder / "model"), table


@pytest.mark.slow
def test_a_flash_budget_is_met_by_the_c_which_reads_only_the_listed_bytes(cli, detector, tmp_path, capsys):
    found = cli.json("prune", detector[0], "--data", detector[1], "--keep", "flash=5KB", "--out", tmp_path / "a")
    stated = cli.json("export", tmp_path / "a", "--format", "c", "--out", tmp_path / "c")
    assert 0.9 * 5120 < found["budget"]["achieved"]["flash"] == stated["flash_bytes"] <= 5120
    printing.pruning(found)
    assert f"({stated['flash_bytes']:,} bytes of flash)" in capsys.readouterr().out
    # Without the cross-compiler, the stated flash has an allowance that holds for this machine's code too.
    arm = "arm-none-eabi-" * bool(shutil.which("arm-none-eabi-gcc"))
    core = ["-mcpu=cortex-m4", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"] * bool(arm)
    built = compiled(tmp_path / "c", *core, "-Os", "-c", files=["model.c"], compiler=f"{arm}gcc")
    assert int(subprocess.check_output([f"{arm}size", built]).split()[9]) <= 5120
    assert found["pruned"]["accuracy"] > 0.95
    read = cli.json("inspect", tmp_path / "a")["inputs_read"]
    assert len(read) == stated["inputs_read"] < 100
    prunelab.write_report(tmp_path / "a")
    assert ", ".join(read) in (tmp_path / "a/tables/inputs.csv").read_text()
    names = prunelab.load(tmp_path / "a").preprocessing.feature_names()
    assert np.isfinite(Library(tmp_path / "c", 3).predict([1 if name in read else np.nan for name in names])[1]).all()
    again = cli.json("prune", tmp_path / "a", "--data", detector[1], "--keep", "params=25%", "--out", tmp_path / "b")
    assert set(again["details"]["inputs_read"]) < set(read)
    assert "smallest size is" in cli.refusal(
        "prune", detector[0], "--data", detector[1], "--keep", "flash=512", "--out", tmp_path / "d"
    )


@pytest.mark.slow
def test_a_fresh_network_takes_over_where_it_wins_on_validation_data(tmp_path):
    inputs = torch.randn(3000, 30)
    labels = (inputs[:, 4] * inputs[:, 21] > 0).long()
    weak = prunelab.train("mlp:40,40", (inputs, labels), steps=10, training={"keep_best": False}).artifact
    result = prunelab.prune(weak, (inputs, labels), keep="params=200", steps=1500)
    scores = result.details["validation_macro_f1"]
    assert (result.details["fresh"], result.steps) == (True, 1500)
    assert scores["fresh"] > 0.9 > scores["repaired"]
    assert {"4", "21"} <= set(result.details["inputs_read"])
    assert prunelab.load(result.save(tmp_path / "a")).model(inputs).equal(result.model(inputs))
    manifest = json.loads((tmp_path / "a/prunelab.json").read_text())
    manifest["edits"][0]["widths"] = [2**24, 2**24, 2]
    (tmp_path / "a/prunelab.json").write_text(json.dumps(manifest))
    with pytest.raises(prunelab.PrunelabError, match="does not fit its own manifest"):
        prunelab.load(tmp_path / "a")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "round_to", "multiple"),
    [
        ("flops=60%", None, 16),
        ("params=60%", None, 16),
        ("flops=6%", None, 8),
        ("flops=60%", 3, 3),
        ("flops=60%", 1, 1),
    ],
)
def test_widths_are_those_that_runtimes_are_fast_at_unless_told_otherwise(keep, round_to, multiple):
    model, options = randomised(small_resnet(width=48, blocks=2)).eval(), {"samples": 64, "depth": False}
    result = prunelab.prune(model, TRAIN, test=TEST, limit=8, keep=keep, round_to=round_to, options=options)
    widths = [layer.out_channels for layer in result.model.modules() if isinstance(layer, nn.Conv2d)]
    assert np.gcd.reduce(widths) % multiple == 0
    assert (np.gcd.reduce(widths) % 16 == 0) == (multiple == 16)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "class-blind"])
def test_max_drop_gives_the_smallest_that_passed_on_validation_data(method, capsys):
    model = trained("mlp:64")
    tight, loose = (
        prunelab.prune(model, TRAIN, val=TEST, test=TEST, method=method, max_drop=points, steps=21)
        for points in (3, 25)
    )
    assert loose.pruned.nonzero_params < tight.pruned.nonzero_params < 0.8 * tight.original.nonzero_params
    assert -tight.delta_accuracy_pp < 3 < -loose.delta_accuracy_pp < 25
    passed = [each["keep"] for each in tight.details["max_drop"]["trials"] if each["within"]]
    assert (tight.budget["requested"], tight.steps <= 21) == (passed[-1:], True)
    assert "may have been trained on" not in capsys.readouterr().err


@pytest.mark.slow
def test_max_drop_warns_of_validation_data_that_may_have_been_trained_on_and_refuses_too_little(cli, tmp_path):
    own = prunelab.train("mlp:16", "digits", epochs=5).save(tmp_path / "own")
    flags = "--data", "digits", "--method", "magnitude", "--out", tmp_path / "out", "--force"
    assert "may have been" not in cli("prune", own, *flags, "--max-drop", 9).stderr
    torch.save(prunelab.load(own).model.state_dict(), tmp_path / "w.pt")
    scaling = prunelab.load(own).preprocessing
    weights = "--weights", tmp_path / "w.pt", "--mean", *scaling.mean, "--std", *scaling.std
    assert "may have been trained on" in cli("prune", "mlp:16", *weights, *flags, "--max-drop", 9).stderr
    assert "margin alone" in cli.refusal("prune", own, *flags, "--max-drop", 0.1)
    assert "not both" in cli.refusal("prune", own, *flags, "--max-drop", 1, "--keep", "flops=50%")


def functional(m, x):
    return m.d(m.c(m.b(m.a(x).relu()).relu()).relu())


def four_layers(forward):
    return networks.Net(forward, a=nn.Linear(12, 16), b=nn.Linear(16, 16), c=nn.Linear(16, 16), d=nn.Linear(16, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "keep", "detail"),
    [
        (lambda: four_layers(functional), "params=20", "removed_layers"),
        (lambda: four_layers(lambda m, x: functional(m, x.view(-1, m.a.in_features))), "params=40", "removed_layers"),
        (lambda: four_layers(lambda m, x: m.d(m.c(m.b(m.a(x).relu()).relu().detach()))), "params=50%", "groups"),
        (lambda: four_layers(lambda m, x: functional(m, (x > 0).long().float())), "params=50%", "groups"),
        (
            lambda: nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3)),
            "params=45",
            "inputs_read",
        ),
    ],
)
def test_mlps_as_people_write_them(make, keep, detail):
    data = torch.randn(300, 12), torch.arange(300) % 3
    assert prunelab.prune(make().eval(), data, keep=keep).details[detail]


@pytest.mark.slow
def test_a_layer_too_wide_to_refit_is_still_cut(monkeypatch):
    monkeypatch.setattr("prunelab.methods.auto.analysis.MOST_COLUMNS", 100)
    result = prunelab.prune(trained("resnet"), TRAIN, test=TEST, keep="flops=80%", train_limit=200)
    assert 0 < error(result.model, trained("resnet")) < 0.3


@pytest.mark.slow
def test_a_fresh_network_keeps_the_users_settings_and_type_and_they_are_recorded():
    data, model = (torch.randn(300, 12).double(), torch.arange(300) % 3), four_layers(functional).double()
    settings = {"keep": "params=16", "steps": 200, "options": {"min_width": 1}, "training": {"lr": 0.002}}
    result = prunelab.prune(model, data, **settings)
    used = result.artifact.manifest.provenance[-1]["training"]
    assert (result.details["fresh"], used["lr"], used["schedule"]) == (True, 0.002, "onecycle")
    with pytest.raises(prunelab.PrunelabError, match="out of reach"):
        prunelab.prune(model, data, **settings | {"options": {"min_width": 1, "depth": False}})
