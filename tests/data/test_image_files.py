"""Image files are read as they look, whatever their transparency and depth."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import prunelab
from prunelab import ArrayPreprocessing, PrunelabError
from prunelab.data.image_files import FolderStore

GREYS = np.arange(256, dtype=np.uint8).reshape(16, 16)
DRAWN = GREYS % 3 == 0


def read(path, channels=1, **settings):
    preprocessing = ArrayPreprocessing(shape=(channels, 16, 16), **settings)
    return FolderStore(path.parent, [path.name]).read(torch.tensor([0]), preprocessing)[0].numpy().astype(int)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_blends_with_white(mode, channels, tmp_path):
    image = Image.new(mode, (16, 16), "rgb(51, 51, 51)")
    image.putalpha(Image.fromarray(GREYS))
    image.save(tmp_path / "a.png")
    alpha = GREYS / 255
    assert np.abs(read(tmp_path / "a.png", channels) - (51 * alpha + 255 * (1 - alpha))).max() <= 0.5
    assert (read(tmp_path / "a.png", channels, legacy_decoding=True) == 51).all()


@pytest.mark.parametrize(
    ("mode", "clear", "ending"), [("L", 0, "png"), ("RGB", (0, 0, 0), "png"), ("P", 0, "png"), ("P", 0, "gif")]
)
def test_a_transparent_colour_is_white(mode, clear, ending, tmp_path):
    Image.fromarray(DRAWN.astype(np.uint8) * 10).convert(mode).save(tmp_path / f"a.{ending}", transparency=clear)
    assert (read(tmp_path / f"a.{ending}") == np.where(DRAWN, 10, 255)).all()


def test_a_transparent_grey_of_16_bits_is_white(tmp_path):
    Image.fromarray(np.where(DRAWN, 2570, 2571).astype(np.uint16)).save(tmp_path / "a.png", transparency=2571)
    assert (read(tmp_path / "a.png") == np.where(DRAWN, 10, 255)).all()


def test_a_white_drawing_does_not_vanish(tmp_path):
    image = Image.new("RGBA", (16, 16), "white")
    image.putalpha(Image.fromarray(DRAWN))
    image.save(tmp_path / "a.png")
    assert (read(tmp_path / "a.png") == 255 * DRAWN).all()


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("int32", white) for white in (255, 65535, 2**24 - 1, 2**31 - 1)),
        *(("uint32", white) for white in (255, 65535, 2**32 - 1)),
        *(("float32", white) for white in (1, 255, 65535)),
        ("int16", 32767),
    ],
)
def test_deep_pixels_span_their_range(dtype, white, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (GREYS / 255 * white).astype(dtype))
    assert np.abs(read(tmp_path / "a.tif") - GREYS).max() <= 1


def test_floats_may_overshoot_a_little(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values := (GREYS / 240 - 0.03).astype(np.float32))
    assert np.abs(read(tmp_path / "a.tif") - 255 * values.clip(0, 1)).max() <= 0.501


@pytest.mark.parametrize(
    "values", [GREYS.astype(np.int32) - 100, GREYS / np.float32(50), GREYS * np.float32(1e6), GREYS * np.float32("nan")]
)
def test_pixels_of_no_usual_range_are_refused(values, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values)
    with pytest.raises(PrunelabError, match=r"a\.tif has pixels from .* does not say which are black and white"):
        read(tmp_path / "a.tif")


def test_an_artifact_of_an_older_format_still_drops_transparency(tmp_path):
    folder = prunelab.load_model("mlp:4", input_shape=[1, 16, 16], mean=[0], std=[1]).save(tmp_path / "a")
    Image.new("LA", (16, 16), (0, 0)).save(tmp_path / "clear.png")
    Image.new("L", (16, 16), 0).save(tmp_path / "black.png")
    Image.new("L", (16, 16), 255).save(tmp_path / "white.png")

    def answers(*names):
        return [next(prunelab.predict(folder, tmp_path / f"{name}.png")) for name in names]

    clear, black, white = answers("clear", "black", "white")
    assert clear == white != black
    manifest = json.loads((folder / "prunelab.json").read_text())
    (folder / "prunelab.json").write_text(json.dumps(manifest | {"format_version": 2}))
    assert answers("clear") == [black]
