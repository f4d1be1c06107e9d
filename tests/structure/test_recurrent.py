"""Hidden units of recurrent layers, against a twin in which the cut ones are read by nothing."""

import copy

import pytest
import torch
from torch import nn

import prunelab
from prunelab.structure.channels.engine import ChannelEngine
from prunelab.structure.cost import measure_cost
from tests.networks import Net, blobs, fitted

SHAPE = (5, 6)


def last_step(m, x):
    return m.head(m.rnn(m.front(x).relu())[0][:, -1])


def final_states(m, x):
    hidden, cell = m.rnn(m.front(x).relu().transpose(0, 1))[1]
    return m.head(torch.cat([hidden[-1], cell[0]], 1))


def own_first_state(m, x):
    return m.head(m.rnn(m.front(x), x.new_zeros(1, len(x), m.hidden_size))[0].mean(1))


def cell_by_cell(m, x):
    state = None
    for step in m.front(x).unbind(1):
        state = m.rnn(step, state)
    return m.head(state[0] if isinstance(state, tuple) else state)


def network(forward, rnn, read=16, **more):
    return Net(forward, front=nn.Linear(6, 12), rnn=rnn, head=nn.Linear(read, 4), **more).eval()


MODELS = {
    "GRU": lambda: network(last_step, nn.GRU(12, 16, batch_first=True)),
    "two layers both ways": lambda: network(last_step, nn.LSTM(12, 16, 2, batch_first=True, bidirectional=True), 32),
    "final states": lambda: network(final_states, nn.LSTM(12, 16, 2, bias=False), 32),
    "own first state": lambda: network(own_first_state, nn.RNN(12, 16, batch_first=True), hidden_size=16),
    "GRUCell": lambda: network(cell_by_cell, nn.GRUCell(12, 16)),
    "LSTMCell": lambda: network(cell_by_cell, nn.LSTMCell(12, 16)),
}
if torch.__version__ < "2.13":
    # Its torch.export gives these states a wrong shape, so the model is refused.
    del MODELS["final states"]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_cut_equals_its_masked_twin_and_reloads(name, tmp_path):
    model, data = MODELS[name](), blobs(SHAPE)
    result = prunelab.prune(model, data, method="random", keep="width=50%")
    assert (result.model.rnn.input_size, result.model.rnn.hidden_size) == (6, 8)
    kept, twin = result.kept_channels()["rnn"], copy.deepcopy(model)
    for key, weight in twin.named_parameters():
        if "weight" in key and not key.startswith("front"):
            reads_front = key in ("rnn.weight_ih", "rnn.weight_ih_l0", "rnn.weight_ih_l0_reverse")
            size, stay = (12, kept["inputs"]) if reads_front else (16, kept["outputs"])
            weight *= torch.isin(torch.arange(weight.shape[1]) % size, torch.tensor(stay))
    torch.testing.assert_close(result.model(data[0]), twin(data[0]))
    assert prunelab.load(result.save(tmp_path / "a"), base=model).model(data[0]).equal(result.model(data[0]))


@pytest.mark.parametrize("name", MODELS)
def test_analytic_cost_is_the_measured_one(name):
    model, example = MODELS[name](), torch.randn(2, *SHAPE)
    engine = ChannelEngine(model, example)
    cut = engine.map.everything()
    cut[[group.units[0] for group in engine.map.groups]] = False
    assert engine.map.cost([11, 15]) == measure_cost(engine.checked(lambda: cut)[1].apply(model), example)


def test_a_first_state_of_a_written_size_holds_the_units():
    model = network(lambda m, x: m.head(m.rnn(m.front(x), torch.zeros(1, 5, 16))[0][:, -1]), nn.GRU(12, 16))
    found = prunelab.inspect(model, blobs(SHAPE))
    assert ([group["name"] for group in found["groups"]], found["held"][0]["layers"]) == (["front"], ["rnn"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "thinet", "dais", "obd"])
def test_methods_keep_a_grus_accuracy_and_leave_cudnn_out_of_backward_passes_in_eval_mode(method):
    model, seen = fitted(MODELS["GRU"]().train(), data := blobs(SHAPE)), []

    def watch(gradient):
        seen.append(torch.backends.cudnn.enabled)

    def on_output(module, inputs, output):
        if isinstance(module, nn.GRU) and not module.training and output[0].requires_grad:
            output[0].register_hook(watch)

    keep = "weights=60%" if method == "obd" else "params=60%"
    with nn.modules.module.register_module_forward_hook(on_output):
        result = prunelab.prune(model, data, method=method, keep=keep, steps=30, robustness="fgsm")
    assert result.pruned.accuracy > 0.9
    assert (set(seen), torch.backends.cudnn.enabled) == ({False}, True)
