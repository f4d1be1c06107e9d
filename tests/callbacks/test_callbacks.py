"""Each callback against `PercentilePruner` in a plain loop, in one go and after a resume."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

import prunelab
from tests.networks import blobs

INPUTS, LABELS = blobs((12,), count=48)
ROWS = [{"x": x, "labels": y} for x, y in zip(INPUTS, LABELS, strict=True)]
# Each step accumulates two batches, so an epoch has three.
EPOCHS, BATCH, STEPS = 4, 8, 12
SETTINGS = [{"timing": "epoch"}, {"timing": 2, "schedule": "cubic", "update_pruned": True}, {"timing": "end"}]
every_setting = pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: str(each["timing"]))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x, labels):
        return {"loss": cross_entropy(self.layers(x), labels)}


def optimiser_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def plain_loop(settings):
    optimizer = optimiser_of(model := Network())
    pruner = prunelab.PercentilePruner(model, optimizer, "30%", total_steps=STEPS, **settings)
    for _ in range(EPOCHS):
        for number, batch in enumerate(DataLoader(ROWS, BATCH)):
            (model(**batch)["loss"] / 2).backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad()
                pruner.step()
        pruner.epoch_end()
    pruner.finish()
    return pruner


def assert_same(callback, settings):
    found, expected = callback.pruner, plain_loop(settings)
    assert found.state_dict()["kept"].equal(expected.state_dict()["kept"])
    torch.testing.assert_close(found.state_dict()["values"], expected.state_dict()["values"])
    counts = [[(e["step"], e["epoch"], e["kept"], e["recovered"]) for e in each.events] for each in (found, expected)]
    assert counts[0] == counts[1]


@every_setting
def test_lightning(settings, tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from prunelab.callbacks.lightning import PercentilePruning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return self.network(**batch)

        def validation_step(self, batch):
            return self.network(**batch)

        def configure_optimizers(self):
            return optimiser_of(self)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    for checkpoint in (None, tmp_path / "1.ckpt"):
        saving = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        callbacks = [PercentilePruning("30%", **settings), saving]
        trainer = lightning.Trainer(max_epochs=EPOCHS, accumulate_grad_batches=2, callbacks=callbacks, **quiet)
        trainer.fit(module := Module(), DataLoader(ROWS, BATCH), DataLoader(ROWS, BATCH), ckpt_path=checkpoint)
        assert_same(callbacks[0], settings)
        assert sum(int(layer.weight.count_nonzero()) for layer in module.network.layers[::2]) == 76


def hugging_face(folder, settings, checkpoint=None, **arguments):
    from transformers import Trainer, TrainingArguments

    from prunelab.callbacks.transformers import PercentilePruning

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(DataLoader(ROWS, BATCH))

    arguments |= {"num_train_epochs": EPOCHS, "per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 2}
    arguments |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_steps": 1, "use_cpu": True}
    model, callback = Network(), PercentilePruning("30%", **settings)
    arguments = TrainingArguments(folder, report_to="none", disable_tqdm=True, **arguments)
    trainer = InOrder(model, arguments, callbacks=[callback], optimizers=(optimiser_of(model), None))
    # In transformers 5.2, the accelerator would divide the loss by the accumulated steps a second time.
    trainer.accelerator.gradient_accumulation_steps = 1
    trainer.train(checkpoint)
    return callback


@every_setting
def test_transformers(settings, tmp_path):
    assert_same(hugging_face(tmp_path, settings), settings)
    # At an epoch's end, and within one.
    for step in (6, 7):
        assert_same(hugging_face(tmp_path, settings, str(tmp_path / f"checkpoint-{step}")), settings)


def test_a_checkpoint_from_elsewhere_must_be_named_to_the_callback_too(tmp_path):
    hugging_face(tmp_path / "first", {})
    checkpoint = str(tmp_path / "first/checkpoint-4")
    with pytest.raises(prunelab.PrunelabError, match="resume_from_checkpoint="):
        hugging_face(tmp_path / "second", {}, checkpoint)
    assert_same(hugging_face(tmp_path / "second", {}, checkpoint, resume_from_checkpoint=checkpoint), {})


def test_mistakes_are_refused_before_training():
    from prunelab.callbacks.transformers import PercentilePruning

    for arguments, cause in (({"keep": "150%"}, "at most 100%"), ({"timing": "often"}, "step, epoch, end")):
        with pytest.raises(prunelab.PrunelabError, match=cause):
            PercentilePruning(**arguments)
