import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from prunelab.data import ArrayPreprocessing, Feed, as_data
from prunelab.training import Hook, Trainer, TrainingSettings, distillation
from tests.networks import LeNet, conv, noise_data, pooled_head

SETTINGS = TrainingSettings(40, 0.1, "sgd", "constant", 0.01, "none", mixed_precision=False)


def trainer(data, steps, **changes):
    return Trainer(
        Feed(as_data(data).main, ArrayPreprocessing(), torch.device("cpu")), replace(SETTINGS, **changes), steps
    )


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sgd", lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True)),
        ("adam", lambda p: torch.optim.Adam(p, 0.1, weight_decay=0.01)),
        ("adamw", lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.01)),
    ],
)
def test_it_is_the_loop_one_would_write(name, make):
    data, model = noise_data((3, 5, 5)), nn.Sequential(conv(3, 4), nn.Tanh(), pooled_head(4))
    by_hand = copy.deepcopy(model)
    optimizer = make(by_hand.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        cross_entropy(by_hand(data[0]), data[1]).backward()
        optimizer.step()
    trainer(data, 5, optimizer=name).fit(model, 5)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), atol=1e-4, rtol=1e-3)


def test_schedules():
    def rates(name):
        return [replace(SETTINGS, schedule=name).rate(step, 100) for step in range(100)]

    assert rates("step")[::25] == pytest.approx([0.1, 0.1, 0.01, 0.001])
    assert [rates(name).index(0.1) for name in ("cosine", "onecycle")] == [5, 30]
    assert rates("onecycle")[65] == pytest.approx(0.05)
    assert 0 < rates("cosine")[-1] < 1e-4


def test_hooks_see_each_step_and_epoch_and_a_penalty_acts():
    model, events = nn.Linear(3, 4), []

    class Pull(Hook):
        def penalty(self):
            return (model.bias - 5).square().sum()

        def after_step(self, step):
            events.append(step)

        def after_epoch(self, epoch):
            events.append(f"epoch {epoch}")

    trainer(noise_data((3,)), 60, batch_size=15).fit(model, 60, hooks=[Pull()])
    assert events[:8] == [0, 1, 2, "epoch 0", 3, 4, 5, "epoch 1"]
    assert model.bias.tolist() == pytest.approx([5] * 4, abs=0.1)


def test_distillation_finds_the_teacher_without_labels():
    (x, _), teacher, student = noise_data((3,)), nn.Linear(3, 4), nn.Linear(3, 4)
    trainer((x, torch.zeros(40)), 200, weight_decay=0).fit(student, 200, distillation(teacher))
    torch.testing.assert_close(student(x).softmax(1), teacher(x).softmax(1), atol=1e-3, rtol=0)


def test_zeros_stay_zero():
    model = nn.Linear(6, 4)
    model.weight.data[:, ::2] = 0
    before = model.weight.clone()
    trainer(noise_data((6,)), 5, optimizer="adamw").fit(model, 5)
    assert (model.weight == before).equal(before == 0)


@pytest.mark.parametrize(
    ("make", "fast"), [(lambda: nn.Sequential(conv(3, 6), conv(6, 4), pooled_head(4)), True), (LeNet, False)]
)
def test_channels_last_and_mixed_precision_where_the_model_allows(make, fast):
    model, seen = make(), []
    second = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1]
    second.register_forward_hook(
        lambda _, __, y: seen.append((y.dtype, y.is_contiguous(memory_format=torch.channels_last)))
    )
    trainer(noise_data((3 if fast else 1, 32, 32), count=4), 1, mixed_precision=True).fit(model, 1)
    assert seen[-1] == (torch.bfloat16, fast)
    assert second.weight.is_contiguous()
    assert second.weight.dtype == torch.float32


def test_no_phase_may_overspend():
    with pytest.raises(RuntimeError, match="3 are left"):
        trainer(noise_data((3,)), 3).fit(nn.Linear(3, 4), 4)
