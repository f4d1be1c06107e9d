"""Small models for the tests."""

import torch
from torch import nn
from torch.nn import functional as F

from prunelab import ArrayPreprocessing
from prunelab.artifact import Manifest
from prunelab.libraries.library import ModelSpec
from prunelab.methods import Candidate


class Net(nn.Module):
    """Layers by name, and the forward pass as a function of (self, x)."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, kernel=3, **settings):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **settings)


def pooled_head(channels, classes=4):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(
            conv(width, width, bias=False), nn.BatchNorm2d(width), nn.ReLU(), conv(width, width)
        )

    def forward(self, x):
        return F.relu(x + self.branch(x))


def small_resnet(width=12, blocks=4, channels=1, classes=10):
    stem = conv(channels, width), nn.BatchNorm2d(width), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, classes)
    return nn.Sequential(*stem, *(Residual(width) for _ in range(blocks)), *head)


def inline(gate=lambda y: y):
    """Residual sums written in the forward pass, with no module for a block."""

    def forward(m, x):
        x = m.stem(x)
        for first, second in zip(m.firsts, m.seconds, strict=True):
            x = x + gate(second(first(x).relu()))
        return m.head(x)

    firsts, seconds = (nn.ModuleList(conv(*size) for _ in range(3)) for size in ((6, 9), (9, 6)))
    return Net(forward, stem=conv(1, 6), firsts=firsts, seconds=seconds, head=pooled_head(6))


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv2(F.max_pool2d(F.relu(self.conv1(x)), 2))), 2)
        x = x.view(-1, 400)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x)))))


def deep_mlp():
    hidden = [layer for i in range(12) for layer in (nn.Linear(64 + i, 65 + i), nn.LeakyReLU())]
    return nn.Sequential(nn.Linear(40, 64), *hidden, nn.Linear(76, 10))


def conv1d_network():
    def stage(inputs, outputs):
        return nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2)

    return nn.Sequential(*stage(3, 32), *stage(32, 64), nn.Flatten(), nn.Linear(512, 48), nn.ReLU(), nn.Linear(48, 10))


class EncoderClassifier(nn.Module):
    def __init__(self, width=64, heads=4, hidden=128, layers=3):
        super().__init__()
        self.embed = nn.Linear(8, width)
        layer = nn.TransformerEncoderLayer(width, heads, hidden, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x)).mean(1))


class Branching(nn.Module):
    """Cannot be exported."""

    def __init__(self):
        super().__init__()
        self.body = small_resnet()

    def forward(self, x):
        if x.sum() > 1e9:
            x = -x
        return self.body(x)


def noise_data(shape, classes=4, count=40):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(count, *shape, generator=generator), torch.arange(count) % classes


def digit_tensors():
    """(training, test) pairs of tensors."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = torch.tensor(digits.images / 8 - 0.6, dtype=torch.float32)[:, None], torch.tensor(digits.target)
    return (x[:1200], y[:1200]), (x[1200:], y[1200:])


def small_shufflenet():
    from torchvision.models import ShuffleNetV2

    return ShuffleNetV2([2, 2, 1], [24, 48, 96, 192, 256], num_classes=10)


def blobs(shape, classes=4, count=300, noise=1.0):
    """Inputs around a centre for each class."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(count) % classes
    centres = torch.randn(classes, *shape, generator=generator)
    centres += torch.randn(classes, shape[0], *[1] * (len(shape) - 1), generator=generator)
    return centres[labels] + noise * torch.randn(count, *shape, generator=generator), labels


def fitted(model, data, steps=60, loss=F.cross_entropy):
    """Trained without prunelab."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(len(data[0]), (steps, 32)):
        optimizer.zero_grad()
        loss(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()
    return model.eval()


def tinted(count=300, side=24, noise=1.0, seed=0):
    """Noisy images of one of four colours, which any size shows."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % 4
    colours = torch.cat([torch.eye(3), -torch.ones(1, 3) / 2])[labels] + 0.2 * torch.randn(
        count, 3, generator=generator
    )
    return colours[..., None, None] + noise * torch.randn(count, 3, side, side, generator=generator), labels


def two_convolutions(width=48):
    layers = [each for inputs in (3, width) for each in (conv(inputs, width), nn.BatchNorm2d(width), nn.ReLU())]
    return nn.Sequential(*layers, pooled_head(width))


def small_vit(depth=1):
    import timm

    settings = {"img_size": 24, "patch_size": 4, "embed_dim": 16, "depth": depth, "num_heads": 1, "num_classes": 4}
    return timm.create_model("vit_tiny_patch16_224", **settings)


def candidate_of(model):
    """A copy of the model to edit, without any data."""
    manifest = Manifest(base=ModelSpec.of_own_class(model), preprocessing=ArrayPreprocessing())
    return Candidate.of(model, manifest, data=None).copy()
