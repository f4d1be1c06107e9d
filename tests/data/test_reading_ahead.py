"""Image files are decoded ahead of the model, which changes no batch."""

import threading
from collections import Counter

import pytest
import torch
from PIL import Image

import prunelab
from prunelab.data import ArrayPreprocessing, Feed, as_data, image_files

PIXELS = torch.randint(256, (24, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(24) // 12
PREPROCESSING = ArrayPreprocessing(shape=(3, 8, 8), mean=[0.5], std=[0.25])


@pytest.fixture
def folder(tmp_path):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS.tolist(), strict=True)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(tmp_path / str(label) / f"{number:02}.png")
    return tmp_path


def feed_of(data):
    return Feed(as_data(data).main, PREPROCESSING, torch.device("cpu"))


def watch_decoding(monkeypatch, see):
    decode = image_files._decode
    monkeypatch.setattr(image_files, "_decode", lambda path, *rest: (see(path), decode(path, *rest))[1])


def test_files_give_the_batches_of_their_pixels_even_after_a_resume(folder):
    torch.manual_seed(0)
    in_memory = feed_of((PIXELS, LABELS)).shuffled(5, "crop,flip")
    expected = [next(in_memory) for _ in range(12)]
    torch.manual_seed(0)
    stopped, resumed = (feed_of(folder).shuffled(5, "crop,flip") for _ in range(2))
    found = [next(stopped) for _ in range(3)]
    resumed.load_state_dict(stopped.state_dict())
    found += [next(resumed) for _ in range(9)]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_next_batch_is_decoded_before_it_is_asked_for(folder, monkeypatch):
    feed, reached = feed_of(folder), threading.Event()
    watch_decoding(monkeypatch, lambda path: path.stem == "09" and reached.set())
    next(feed.batches(5))
    assert reached.wait(60)


def test_more_epochs_decode_no_more_files(folder, monkeypatch):
    decoded = Counter()
    for epochs in (1, 3):
        with monkeypatch.context() as patch:
            watch_decoding(patch, lambda path, epochs=epochs: decoded.update([epochs]))
            prunelab.train("mlp:4", folder, epochs=epochs)
    assert decoded[3] == decoded[1] >= len(PIXELS)
