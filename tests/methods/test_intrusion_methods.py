"""The intrusion paper's models and methods, and the traps in their public implementations."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

import prunelab
from prunelab.libraries.builtin import CifarResNet, intrusion_detector
from prunelab.methods.width.admm_joint import onto_capped_simplex, onto_sphere
from prunelab.methods.width.gates import Gates
from prunelab.methods.width.iterative_theseus import IterativeTheseusOptions, replacements
from prunelab.structure.channels.absorbing import absorb_units
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import count_params
from tests.masked_twin import randomised
from tests.networks import EncoderClassifier, Net, conv, digit_tensors, noise_data, pooled_head, small_resnet

LEVELS = ["99%,90%", "87%,79%", "74%,68%", "62%,56%", "49%,45%", "37%,34%", "25%,23%", "12%,11%", "8%,7%", "4%,4%"]
SIZES = {
    (75, 5, 329_720): [291412, 237525, 187204, 141226, 101694, 68807, 41338, 16838, 10530, 5129],
    (175, 10, 1_233_435): [1055392, 843130, 650867, 474443, 330928, 213795, 120500, 44872, 26818, 12675],
}
(X, Y), (TEST_X, TEST_Y) = digit_tensors()
TRAIN, TEST = (X.flatten(1), Y), (TEST_X.flatten(1), TEST_Y)


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    training = {"lr": 2e-3, "schedule": "onecycle", "clip": 1}
    return prunelab.train(intrusion_detector(40, 64, 10), TRAIN, test=TEST, steps=300, training=training).model.eval()


def linears(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


@pytest.mark.slow
@pytest.mark.parametrize(("width", "classes", "params"), SIZES)
def test_recreation_gives_the_papers_sizes(width, classes, params):
    model, data = intrusion_detector(width, 1515, classes), noise_data((1515,), classes)
    assert count_params(model) == params
    found = [prunelab.prune(model, data, method="recreation", keep=f"width={level}", steps=1) for level in LEVELS]
    assert [result.pruned.params for result in found] == SIZES[width, classes, params]


@pytest.mark.slow
def test_the_signal_survives_27_layers(detector):
    assert prunelab.evaluate(detector, TEST).accuracy > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("method", ["thinet", "dais", "admm-joint", "iterative-theseus", "bert-theseus", "recreation"])
def test_each_method_keeps_a_deep_mlp_working(detector, method, tmp_path):
    result = prunelab.prune(
        detector, TRAIN, test=TEST, method=method, keep="params=50%", steps=300, training={"clip": 1}
    )
    assert result.pruned.accuracy > 0.8
    loaded = prunelab.load(result.save(tmp_path / "a"), base=intrusion_detector(40, 64, 10))
    assert loaded.model(TEST[0]).equal(result.model(TEST[0]))


@pytest.mark.slow
def test_a_signal_that_a_cut_kills_is_revived_for_training(detector):
    dead, revived = (
        prunelab.prune(detector, TRAIN, test=TEST, method="random", keep="width=40%", steps=n) for n in (0, 1)
    )
    assert (dead.collapsed, revived.details["revived"]) == (True, True)
    before, after = (model(TEST[0]).detach().std(0) for model in (detector, revived.model))
    assert 0.3 < after.mean() / before.mean() < 3


def steps_taken(model, data, **settings):
    """For each optimiser step: the optimiser, and its parameters' shapes, values and gradients after it."""
    seen = []

    def record(optimizer, *_):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        seen.append((optimizer, [(p.detach().clone(), p.grad is not None and bool(p.grad.any())) for p in parameters]))

    with register_optimizer_step_post_hook(record):
        return prunelab.prune(model, data, **settings), seen


def test_theseus_successors_alone_learn_and_keep_their_activation(detector):
    options = {"group": 9, "replacing": 1, "start": 1}
    result, seen = steps_taken(detector, TRAIN, method="bert-theseus", steps=5, options=options)
    first, *successors, head = linears(result.model)
    assert [tuple(value.shape) for value, _ in seen[0][1]][::2] == [(49, 40), (58, 49), (67, 58)]
    assert all(moved for _, moved in seen[0][1])
    assert all(layer.weight.equal(value) for layer, (value, _) in zip(successors, seen[-1][1][::2], strict=True))
    assert (first.weight.equal(detector[0].weight), head.weight.equal(detector[-1].weight)) == (True, True)
    working = [type(layer) for layer in result.model if not isinstance(layer, nn.Identity | nn.Dropout)]
    assert working == [nn.Linear, *[nn.Linear, nn.LeakyReLU] * 3, nn.Linear]


def test_theseus_with_runs_of_one_replaces_each_hidden_layer_by_an_untrained_one(detector):
    options = {"group": 1, "replacing": 1}
    result = prunelab.prune(detector, TRAIN, method="bert-theseus", steps=1, options=options, training={"lr": 1e-9})
    pairs = list(zip(linears(result.model), linears(detector), strict=True))
    assert all(new.weight.shape == old.weight.shape for new, old in pairs)
    assert [new.weight.allclose(old.weight, atol=1e-3) for new, old in pairs] == [True, *[False] * 27, True]


def test_theseus_with_runs_of_one_block():
    model = CifarResNet(20)
    result = prunelab.prune(model, noise_data((3, 8, 8)), method="bert-theseus", steps=2, options={"group": 1})
    assert result.pruned.params == result.original.params
    assert not result.model.layer2[1].conv1.weight.allclose(model.layer2[1].conv1.weight, atol=0.05)


@pytest.mark.parametrize("draw", ["batch", "sample"])
def test_theseus_starts_from_the_fit_of_its_run(draw):
    def forward(m, x):
        return m.d(F.relu(m.c(F.relu(m.b(F.relu(m.a(x)))))))

    model = Net(forward, a=nn.Linear(6, 4), b=nn.Linear(4, 9), c=nn.Linear(9, 5), d=nn.Linear(5, 4))
    model.b.bias.data.fill_(20)
    data = noise_data((6,), count=200)
    result = prunelab.prune(
        model, data, method="bert-theseus", keep="params=99%", steps=2, options={"draw": draw}, training={"lr": 1e-9}
    )
    assert (result.details["group"], type(result.model.b)) == (2, nn.Identity)
    torch.testing.assert_close(result.model(data[0]), model(data[0]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("make", "shape", "left"), [(lambda: CifarResNet(20), (3, 8, 8), 0.35), (EncoderClassifier, (5, 8), 0.35)]
)
def test_theseus_on_blocks(make, shape, left):
    result = prunelab.prune(make(), noise_data(shape), method="bert-theseus", keep="flops=40%", steps=4)
    assert (result.details["group"], result.pruned.flops < left * result.original.flops) == (3, True)


def test_dais_alternates_on_separate_training_data_in_full_batches_and_then_fine_tunes():
    batches = []

    def forward(m, x):
        if m.training:
            batches.append(x[:, 0].tolist())
        return m.b(m.a(x).relu())

    model, ids = Net(forward, a=nn.Linear(2, 10), b=nn.Linear(10, 2)), torch.arange(200.0)
    data, held_out = (torch.stack([ids, ids], 1) / 200, ids % 2), (-torch.ones(9, 2), torch.zeros(9))
    settings = {"val": held_out, "test": held_out, "training": {"batch_size": 20}, "options": {"search": 0.5}}
    _, seen = steps_taken(model, data, method="dais", keep="params=60%", steps=40, **settings)
    for_weights, for_gates = ({value for batch in batches[turn:20:2] for value in batch} for turn in (0, 1))
    assert (len(for_weights), len(for_gates), for_weights & for_gates) == (140, 60, set())
    assert {len(batch) for batch in batches} == {20}
    assert min(map(min, batches)) >= 0
    assert [len(parameters) for _, parameters in seen] == [4, 1] * 10 + [4] * 20
    assert len({id(optimizer) for optimizer, _ in seen}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dais", "admm-joint"])
def test_gates_find_the_units_that_matter(method):
    model = nn.Sequential(nn.Linear(4, 12, bias=False), nn.ReLU(), nn.Linear(12, 4, bias=False)).requires_grad_(False)
    useful = [1, 4, 6, 11]
    model[0].weight.zero_()[useful] = torch.eye(4)
    model[2].weight.normal_()[:, useful] = torch.eye(4)
    x = torch.randn(400, 4).abs()
    result = prunelab.prune(model, (x, x.argmax(1)), method=method, keep="width=33%", steps=600)
    assert result.artifact.manifest.edits[0].selections[0].positions().tolist() == useful


def test_the_expected_cost_is_the_cost_at_whole_counts():
    channel_map = ChannelEngine(CifarResNet(20).eval(), torch.randn(2, 3, 8, 8)).map
    counts = channel_map.sizes // 2 + np.arange(12) % 3
    expected = channel_map.expected_cost(torch.tensor(counts, dtype=torch.float64))
    assert {kind: round(float(value)) for kind, value in expected.items()} == vars(channel_map.cost(counts))


def test_only_a_projection_has_its_ends_gated_apart():
    def forward(m, x):
        x = m.stem(x)
        return m.head(m.b(m.a(x)) + m.project(x))

    model = Net(forward, stem=conv(1, 4), a=conv(4, 5), b=conv(5, 6), project=conv(4, 6, 1), head=pooled_head(6))
    found = [ChannelEngine(each.eval(), torch.randn(2, 1, 8, 8)).map.projections() for each in (model, small_resnet())]
    assert found == [[(0, 2)], []]


def test_shut_gates_are_a_cut_and_leave_nothing_behind():
    model, x = randomised(small_resnet()), torch.randn(3, 1, 8, 8)
    before = model(x)
    engine = ChannelEngine(model, x)
    gates = Gates(engine.map)
    values = (torch.arange(sum(gates.sizes)) % 3 > 0).float()
    with gates.applied(lambda: values):
        gated = model(x)
    assert model(x).equal(before)
    _, edit = engine.checked(lambda: gates.by_unit(1 - values) == 0)
    torch.testing.assert_close(edit.apply(model)(x), gated)


def test_admms_projections_against_scipy():
    a = torch.randn(7, dtype=torch.float64)

    def nearest(**limits):
        return minimize(lambda v: ((v - a.numpy()) ** 2).sum(), np.full(7, 0.4), tol=1e-12, **limits).x

    simplex = nearest(bounds=[(0, 1)] * 7, constraints={"type": "eq", "fun": lambda v: v.sum() - 3})
    sphere = nearest(constraints={"type": "eq", "fun": lambda v: ((v - 0.5) ** 2).sum() - 7 / 4})
    np.testing.assert_allclose(onto_capped_simplex(a, 3), simplex, atol=1e-5)
    np.testing.assert_allclose(onto_sphere(a), sphere, atol=1e-5)


@pytest.mark.slow
def test_admms_weight_constraint_removes_weights(detector):
    options = {"density": 0.25}
    result = prunelab.prune(detector, TRAIN, method="admm-joint", keep="width=50%", steps=20, options=options)
    for layer in linears(result.model):
        assert layer.weight.count_nonzero() == -(-layer.weight.numel() // 4)


@pytest.mark.slow
def test_admm_drives_the_weights_towards_their_constraint():
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def accuracy(**rho):
        options = {"density": 0.1, "search": 1, **rho}
        settings = {"keep": "width=50%", "steps": 600, "options": options, "training": {"lr": 0.01}}
        return prunelab.prune(model, TRAIN, test=TEST, method="admm-joint", **settings).pruned.accuracy

    assert accuracy() > accuracy(rho=1e-9, final_rho=1e-9) + 0.2


def test_iterative_theseus_sweeps_from_input_to_output():
    order = replacements([75, 76, 77], [50, 19, 60], IterativeTheseusOptions())
    assert order == [(0, 65), (1, 46), (2, 60), (0, 55), (1, 19), (0, 50)]


def test_a_fit_stands_in_for_units_that_others_determine():
    model = nn.Sequential(conv(3, 6), conv(6, 5), pooled_head(5))
    with torch.no_grad():
        for tensor in (model[0].weight, model[0].bias):
            tensor[4:] = torch.stack([tensor[0] - 2 * tensor[3], 3 * tensor[1]])
    x = torch.randn(20, 3, 6, 6)
    channel_map, fitted = ChannelEngine(model, x).map, copy.deepcopy(model)
    absorb_units(channel_map, channel_map.groups[0].units[4:], channel_map.groups[0].units[:4], [x])
    model[1].weight.data[:, 4:] = 0
    torch.testing.assert_close(model[:2](x), fitted[:2](x), atol=5e-3, rtol=0)


@pytest.mark.slow
def test_fresh_replacements_are_new_weights(detector):
    def similarity(init):
        settings = {"steps": 2, "options": {"init": init}, "training": {"lr": 1e-9}}
        pruned = prunelab.prune(detector, TRAIN, method="iterative-theseus", keep="width=50%", **settings).model
        return float(F.cosine_similarity(pruned[0].weight.detach(), detector[0].weight.detach()[:20]).mean())

    assert abs(similarity("fresh")) < 0.2 < 0.99 < similarity("fit")


@pytest.mark.slow
@pytest.mark.parametrize(("method", "images"), [("thinet", False), ("first-blocks", True), ("bert-theseus", True)])
def test_tofd_steps_on_every_batch_and_leaves_no_heads(detector, method, images):
    model, data = (small_resnet(), (X, Y)) if images else (detector, TRAIN)
    result, seen = steps_taken(model, data, method=method, keep="flops=80%", steps=40, recovery="tofd")
    assert len(seen) == result.steps == 40
    assert set(result.model.state_dict()) <= set(model.state_dict())
    *_, (heads, _), (last, parameters) = [(a, p) for (a, p), (b, _) in pairwise([*seen, (None, 0)]) if a is not b]
    assert len(heads.param_groups[0]["params"]) == 3 * 4
    assert len(parameters) == len(list(result.model.parameters())) + 3 * 5
    assert all(moved for _, moved in parameters[-15:])
    assert last is not heads
