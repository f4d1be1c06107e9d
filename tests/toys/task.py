"""A toy task: outputs are quantities, and a few large errors matter less than their squares."""

from torch.nn.functional import huber_loss

from prunelab import Task


class Huber(Task):
    name = "huber"

    def divergence(self, student, teacher, batch):
        # In units of each output's spread, so that a model that gives a constant scores about 1.
        spreads = {name: teacher[name].std() + 1e-12 for name in self.counted(teacher)}
        losses = [2 * huber_loss(student[name] / each, teacher[name] / each) for name, each in spreads.items()]
        return sum(losses) / len(losses)
