import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune as torch_prune

import prunelab
from prunelab import PercentilePruner, PrunelabError
from prunelab.data import ArrayPreprocessing, Feed, as_data
from prunelab.methods.weights import obd
from prunelab.methods.weights.selection import highest, highest_on_device
from prunelab.methods.weights.surgery import updated_mask
from tests.networks import conv, noise_data

FAMILY = ["percentile", "class-blind", "han", "surgery", "obd"]
OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, weight_decay=0.1),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=0.1),
}
X, Y = noise_data((2, 4, 4))


def network():
    return nn.Sequential(conv(2, 6), nn.Tanh(), nn.Flatten(), nn.Linear(96, 4))


def flat(model):
    return torch.cat([model[0].weight.detach().flatten(), model[3].weight.detach().flatten()])


def learn(model, optimizer):
    optimizer.zero_grad()
    cross_entropy(model(X), Y).backward()
    optimizer.step()


@settings(max_examples=50)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.data())
def test_selection_is_exact_with_ties(values, data):
    scores, count = torch.tensor(values).float(), data.draw(st.integers(1, len(values)))
    order = scores.argsort(descending=True, stable=True)
    for select in (highest, highest_on_device):
        kept, threshold = select(scores, count)
        assert (kept.nonzero()[:, 0].tolist(), threshold) == (sorted(order[:count].tolist()), scores[order[count - 1]])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_one_weight_is_cut_held_restored_and_kept(name):
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 0.6, 0.5, 0.1]])
    optimizer = OPTIMIZERS[name](model.parameters())
    pruner = PercentilePruner(model, optimizer, keep="50%")

    def step():
        # The second weight is pushed towards zero, and the third, which is followed, away from it.
        model.weight.grad = torch.tensor([[-0.2, 1.0, -0.1, 0.0]])
        optimizer.step()
        pruner.step()
        return float(model.weight.detach()[0, 2])

    old = step()
    pruner.epoch_end()
    assert (model.weight[0, 2], old != 0.5) == (0, True)
    while model.weight[0, 1] > 0.4:
        assert step() == 0
    pruner.epoch_end()
    assert model.weight[0, 1:].tolist() == [0, old, 0]
    assert step() not in (0, old)
    assert pruner.finish().weight[0].ne(0).tolist() == [True, False, True, False]
    assert [(event["cut"], event["recovered"]) for event in pruner.events] == [(2, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize("update_pruned", [False, True])
@pytest.mark.parametrize("timing", ["step", 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_event_is_the_plain_definitions(name, timing, update_pruned):
    model = network()
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.param_groups[0]["weight_decay"] = 2.0
    pruner = PercentilePruner(model, optimizer, keep="20%", timing=timing, update_pruned=update_pruned)
    values, kept, recovered = flat(model), torch.ones(492, dtype=torch.bool), 0
    last = values
    for step in range(1, 61):
        learn(model, optimizer)
        values = torch.where(kept, flat(model), values + update_pruned * flat(model))
        pruner.step()
        if timing == "step" or step % timing == 0:
            largest = values.abs().topk(98)
            before, kept = kept, torch.zeros_like(kept).index_fill(0, largest.indices, True)
            event = pruner.events[-1]
            assert (event["step"], event["kept"], event["threshold"]) == (step, 98, largest.values[-1])
            assert (event["cut"], event["recovered"]) == ((before & ~kept).sum(), (kept & ~before).sum())
            assert event["density"] == {"0": int(kept[:108].sum()) / 108, "3": int(kept[108:].sum()) / 384}
            assert event["movement"] == pytest.approx(float((values - last).norm()), rel=1e-4)
            recovered, last = recovered + event["recovered"], values
        assert flat(model).equal(values * kept)
    assert recovered > 20


def test_equal_weights_are_cut_to_the_exact_count():
    model = network()
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    pruner = PercentilePruner(model, keep="33%", timing="step")
    for _ in range(3):
        pruner.step()
        assert flat(model).count_nonzero() == 162
    assert (model[3].bias == 0.5).all()


def test_the_cubic_schedule():
    model = network()
    pruner = PercentilePruner(model, keep="10%", timing="step", schedule="cubic", ramp=0.5, total_steps=8)
    for _ in range(6):
        pruner.step()
    assert [event["kept"] for event in pruner.events] == [49 + 443 * n**3 // 64 for n in (3, 2, 1, 0, 0, 0)]


@pytest.mark.parametrize("update_pruned", [False, True])
def test_a_saved_state_goes_on_as_if_never_stopped(update_pruned):
    def start():
        model = network()
        optimizer = OPTIMIZERS["adamw"](model.parameters())
        return model, optimizer, PercentilePruner(model, optimizer, "20%", timing=4, update_pruned=update_pruned)

    def run(model, optimizer, pruner, steps):
        for _ in range(steps):
            learn(model, optimizer)
            pruner.step()

    first, second, file = start(), start(), io.BytesIO()
    run(*first, 10)
    torch.save([part.state_dict() for part in first], file)
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    run(*first, 15)
    run(*second, 15)
    assert flat(first[2].finish()).equal(flat(second[2].finish()))
    assert [event["recovered"] for event in first[2].events] == [event["recovered"] for event in second[2].events]


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adafactor, torch.optim.NAdam])
def test_other_optimisers_with_mixed_precision_leave_the_model_ordinary(kind):
    model = network().to(memory_format=torch.channels_last)
    keys, optimizer, scaler = list(model.state_dict()), kind(model.parameters()), torch.GradScaler("cpu")
    pruner = PercentilePruner(model, optimizer, keep="25%", timing="step")
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model(X), Y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        pruner.step()
        assert (flat(copy.deepcopy(model)).count_nonzero(), list(model.state_dict())) == (123, keys)


def test_off_the_cpu_a_step_reads_no_value():
    """Meta tensors have no values, so anything that would make the host wait for a GPU fails on them."""
    model = network()
    pruner = PercentilePruner(model, keep="10%", timing="step")
    pruner._weights.tensors = [weight.to("meta") for weight in pruner._weights.tensors]
    for name, value in vars(pruner).items():
        if isinstance(value, torch.Tensor):
            setattr(pruner, name, value.to("meta"))
    pruner.step()
    pruner.step()
    assert [figures.is_meta for _, _, figures in pruner._log] == [True, True]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep": "0%"}, "above 0%"),
        ({"keep": "101%"}, "at most 100%"),
        ({"keep": 0.1}, "weights=10%"),
        ({"timing": "batch"}, "step, epoch, end, or a number"),
        ({"timing": 0}, "step, epoch, end, or a number"),
        ({"schedule": "cubic"}, "total_steps"),
        ({"optimizer": torch.optim.SGD(network().parameters())}, "none of this model's weights"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(PrunelabError, match=message):
        PercentilePruner(network(), **settings)


def test_non_finite_weights_and_an_emptied_layer_are_named(capsys):
    model = network()
    model[3].weight.data *= 1e-4
    PercentilePruner(model, keep="10%").finish()
    assert "No weight is left in 3." in capsys.readouterr().err
    model[0].weight.data[0] = torch.inf
    with pytest.raises(PrunelabError, match="weights of 0 hold NaN or infinite"):
        PercentilePruner(model)


@pytest.mark.parametrize("method", FAMILY)
def test_the_control_has_the_same_start_batches_and_steps(method):
    training = {"augment": "crop"}
    result = prunelab.prune("mlp:32", "digits", method=method, keep="weights=100%", epochs=3, training=training)
    assert (result.to_dict()["compared_with"], result.steps) == ("control", 63)
    assert result.details["history"] == result.details["control_history"]
    assert list(result.details["history"][2]) == [
        "epoch",
        "train_loss",
        "train_accuracy",
        "val_loss",
        "val_accuracy",
        "weight_change",
    ]
    assert (
        result.original == result.pruned == prunelab.train("mlp:32", "digits", epochs=3, training=training).measurement
    )


@pytest.mark.slow
@pytest.mark.parametrize("method", FAMILY)
def test_each_method_trains_a_sparse_model_from_scratch(method):
    result = prunelab.prune("mlp:64", "digits", method=method, keep="weights=20%", epochs=20, training={"lr": 0.01})
    assert result.pruned.nonzero_params == 947 + 74
    assert result.pruned.accuracy > 0.9


def test_class_blind_is_torchs_global_pruning():
    model = network()
    pruned = prunelab.prune(model, (X, Y), method="class-blind", keep="weights=25%").model
    torch_prune.global_unstructured(
        [(model[0], "weight"), (model[3], "weight")], torch_prune.L1Unstructured, amount=0.75
    )
    assert flat(pruned).equal(flat(model))


def test_hans_thresholds_are_one_multiple_of_each_layers_deviation():
    model = network()
    model[3].weight.data *= 1e-3
    result = prunelab.prune(model, (X, Y), method="han", keep="weights=25%")
    q = result.details["events"][-1]["threshold"]
    assert [event["kept"] for event in result.details["events"]] == [round(492 * 0.25 ** (n / 5)) for n in range(1, 6)]
    for layer in (0, 3):
        weight = model[layer].weight
        assert (result.model[layer].weight != 0).equal(weight.abs() >= (q - 1e-6) * weight.std(correction=0))


def test_surgerys_band_and_splicing():
    magnitudes = torch.tensor([0.89, 0.91, 1.09, 1.11])
    masks = [updated_mask(magnitudes, torch.ones(4), torch.full((4,), kept)).tolist() for kept in (True, False)]
    assert masks == [[False, True, True, True], [False, False, False, True]]
    result = prunelab.prune("mlp:32", "digits", method="surgery", keep="weights=20%", steps=200, training={"lr": 0.01})
    assert result.details["spliced"] > 0


@pytest.mark.parametrize(("most", "copies", "tolerance"), [(obd.MOST_FOR_EXACT, 1, 1e-5), (0, 500, 0.1)])
def test_the_gauss_newton_diagonal_is_the_hessians_for_a_linear_model(monkeypatch, most, copies, tolerance):
    monkeypatch.setattr(obd, "MOST_FOR_EXACT", most)
    model, (x, y) = nn.Linear(5, 4), noise_data((5,), count=8)
    hessian = torch.autograd.functional.hessian(lambda w: cross_entropy(x @ w.T + model.bias, y), model.weight.detach())
    feed = Feed(as_data((x.repeat(copies, 1), y.repeat(copies))).main, ArrayPreprocessing(), torch.device("cpu"))
    found = obd.gauss_newton_diagonal(model, [model.weight], feed)
    torch.testing.assert_close(found, hessian.view(20, 20).diagonal(), rtol=tolerance, atol=1e-6)


def test_a_sparse_artifact_is_small_and_exact(tmp_path):
    options = {"timing": "step", "schedule": "cubic"}
    result = prunelab.prune("mlp:2500", "digits", method="percentile", keep="weights=2%", epochs=8, options=options)
    folder = result.save(tmp_path / "a")
    assert sum(file.stat().st_size for file in folder.iterdir()) < 4 * result.pruned.params / 10
    torch.testing.assert_close(prunelab.load(folder).model.state_dict(), result.model.state_dict(), rtol=0, atol=0)
    assert len(result.to_dict()["details"]["events"]) == result.steps


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    result = prunelab.prune("mlp:64", "digits", method="han", keep="weights=10%", epochs=8)
    return result, result.save(tmp_path_factory.mktemp("sparse") / "a")


@pytest.mark.parametrize("method", [*FAMILY, "train"])
def test_zeros_stay_zero_afterwards(sparse, method):
    before, folder = sparse[0].model, sparse[1]
    if method == "train":
        after = prunelab.train(folder, "digits", steps=10, training={"keep_best": False}).model
    else:
        options = {"percentile": {"update_pruned": True, "timing": 2}, "obd": {"samples": 4}}.get(method)
        after = prunelab.prune(folder, "digits", method=method, keep="weights=50%", steps=10, options=options).model
    for layer in (1, 3):
        assert (after[layer].weight == 0).equal(before[layer].weight == 0)
        assert not after[layer].weight.equal(before[layer].weight)


def test_raw_values(cli, tmp_path):
    cli.json("train", "mlp:16", "--data", "digits", "--no-normalise", "--out", tmp_path / "a")
    pixels = torch.tensor([[[[0, 7, 255]]]], dtype=torch.uint8)
    torch.testing.assert_close(prunelab.load(tmp_path / "a").preprocessing(pixels), pixels.float())


@pytest.mark.slow
def test_surgery_lets_a_starved_layer_grow_back():
    result = prunelab.prune("mlp:300", "digits", method="surgery", keep="weights=3%", epochs=30, training={"lr": 0.01})
    assert (result.details["emptied"], result.pruned.accuracy > 0.8) == ([], True)
