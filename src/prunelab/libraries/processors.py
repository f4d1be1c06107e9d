"""The settings of Hugging Face's tokenisers and image processors, as an artifact stores them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prunelab.data.image_processors import CLASS_KEY, PROBE_SIDE, image_processor
from prunelab.libraries.configurations import self_contained
from prunelab.libraries.library import PREPROCESSOR_CONFIG, TOKENIZER_CONFIG, ProcessorFiles
from prunelab.support.errors import PrunelabError
from prunelab.support.files import scratch_folder


def processor_settings(find: Callable[[str], str | None]) -> dict[str, Any]:
    """Return the settings for images or sound. A processor of texts and images nests the images' in its own file."""
    nested, plain = (find(name) for name in ("processor_config.json", PREPROCESSOR_CONFIG))
    settings = json.loads(Path(nested).read_bytes()).get("image_processor") if nested else None
    return settings or (json.loads(Path(plain).read_bytes()) if plain else {})


def processor_files(processor: Any) -> ProcessorFiles:
    return {PREPROCESSOR_CONFIG: self_contained(json.loads(processor.to_json_string()))}


def tokenizer_files(tokenizer: Any) -> ProcessorFiles:
    with scratch_folder() as folder:
        tokenizer.save_pretrained(folder)
        settings = self_contained(json.loads((folder / TOKENIZER_CONFIG).read_bytes()))
    return {TOKENIZER_CONFIG: {key: value for key, value in settings.items() if not key.endswith(("_file", "_path"))}}


def image_fields(own: Any, config: Any, detects: bool = False) -> dict[str, Any]:
    """Return the fields of ArrayPreprocessing for an image processor. They have no mean if it will be refused."""
    shape = image_shape(config)
    # The settings leave the backend out of the class's name, and the backends resize a little differently.
    settings = processor_files(own)[PREPROCESSOR_CONFIG] | {CLASS_KEY: type(own).__name__}
    size = settings.get("size")
    if detects and isinstance(size, dict):
        settings |= _at_one_size(size)
    stored = json.dumps(settings, sort_keys=True)
    try:
        return {"processor": stored, **image_processor(stored, shape[:1]).fields}
    except PrunelabError:
        return {"processor": stored, "shape": shape}


def _at_one_size(size: dict[str, int | None]) -> dict[str, Any]:
    """Return the settings with which a detector gets whole images at one size: that which it gives a photo of 4:3."""
    short = size.get("shortest_edge")
    if short:
        height, width = short, min(size.get("longest_edge") or 2 * short, 4 * short // 3)
    else:
        height, width = (size.get(side) or size.get(f"max_{side}") or 0 for side in ("height", "width"))
    return {"size": {"height": height, "width": width}, "pad_size": None} if height and width else {}


def image_shape(config: Any) -> tuple[int, ...]:
    config = getattr(config, "vision_config", config)
    side = getattr(config, "image_size", None) or PROBE_SIDE
    sides = (side, side) if isinstance(side, int) else side
    return getattr(config, "num_channels", 3), *sides
