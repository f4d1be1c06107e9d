"""What `export` refuses before any work: a format, a destination or an option that cannot be used."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import get_args

from torch import nn

from prunelab.api.reading import ModelLike, manifest_of
from prunelab.artifact import is_artifact
from prunelab.artifact.quantization import Quantization
from prunelab.libraries.registry import LIBRARIES
from prunelab.support.errors import PrunelabError, listing, unknown
from prunelab.support.output_paths import OTHER_PATH, already_there, require_apart, require_free_file
from prunelab.targets.c.layouts import Layout
from prunelab.targets.c.sources import FILES, check_prefix
from prunelab.targets.converting import FileTarget
from prunelab.targets.registry import TARGETS, converter_for
from prunelab.targets.timing import LatencyOptions

C_MARK = b"made by prunelab"
MODEL_FILE_ENDINGS = (".json", ".safetensors", ".bin", ".model", ".txt")


def scales_of(model: ModelLike) -> Quantization | None:
    """Return the scales of a quantised artifact, or of the folder of one."""
    manifest = None if isinstance(model, nn.Module) else manifest_of(model)
    return manifest.quantization if manifest else None


def check_export(
    path: Path,
    format: str | None,
    int8: bool,
    has_data: bool,
    force: bool,
    scales: Quantization | None = None,
    inputs: Sequence[object] = (),
) -> str:
    """Refuse what can be refused without reading a model's weights or data, and return the format.

    `inputs` are what the command reads, which no file of the export may replace.
    """
    require_apart(path, inputs)
    kind = _format(path, format)
    if int8 and kind in ("pt2", *library_formats()):
        raise PrunelabError(f"{kind} has no int8 form. Use `--format onnx` or `--format c`.")
    if int8 and not (has_data or scales):
        raise PrunelabError("`--int8` needs `--data`, to calibrate on and to measure the accuracy that it loses.")
    is_folder = kind in ("c", *_folder_formats())
    if path.exists() and path.is_dir() != is_folder:
        raise PrunelabError(f"{path} is a {'file' if is_folder else 'folder'}. Choose another `--out|path`.")
    if kind in _folder_formats():
        _require_free_folder(path, force)
        return kind

    converter = converter_for(kind, scales)
    if converter:
        files = list(converter.paths(path).values())
        for file in files:
            require_apart(file, inputs)
    else:
        files = [path / name for name in FILES] if kind == "c" else [path]
    for file in files:
        if file.suffix in (".c", ".h") and file.is_file() and C_MARK not in file.read_bytes()[:200].lower():
            raise PrunelabError(f"{file} is not one that prunelab wrote, and would be lost. {OTHER_PATH}")
    if not force and any(path.glob("*")):
        raise already_there(path)
    for file in files:
        require_free_file(file, force)
    if converter:
        converter(LatencyOptions()).require_installed()
    return kind


def check_written(kind: str, path: Path, files: Collection[Path], force: bool) -> None:
    """Refuse the `files` that an export turns out to have, if one is in the way or they would mix with others."""
    for file in files:
        require_free_file(file, force)
    others = set(path.rglob("*")).difference(files) if kind in _folder_formats() else ()
    read = sorted(str(each.relative_to(path)) for each in others if each.suffix in MODEL_FILE_ENDINGS)
    if read:
        raise PrunelabError(f"{path} has {listing(read)}, which could be read as part of the model. {OTHER_PATH}")


def library_formats() -> dict[str, str | None]:
    """Return the formats that are a library's own, each with its file's ending, or with None for a folder."""
    return {each.format: each.ending for each in LIBRARIES.values() if each.format}


def _folder_formats() -> list[str]:
    return [kind for kind, ending in library_formats().items() if not ending]


def _require_free_folder(path: Path, force: bool) -> None:
    if not any(path.glob("*")):
        return
    if is_artifact(path):
        raise PrunelabError(f"{path} is an artifact, whose weights would be lost. {OTHER_PATH}")
    if not force:
        raise already_there(path)


def _format(path: Path, format: str | None) -> str:
    # The ending of each format's file. C is a folder.
    endings = {"onnx": ".onnx", "pt2": ".pt2", "c": ".c", "gguf": ".gguf"}
    endings |= {each.format: each.endings[0] for each in TARGETS.values() if issubclass(each, FileTarget)}
    endings |= {kind: ending for kind, ending in library_formats().items() if ending}
    by_suffix = next((name for name, ending in endings.items() if ending == path.suffix.lower()), None)
    if format is None and path.suffix and by_suffix in (None, "c"):
        raise PrunelabError(
            f"The name {path} tells no format. Give `--format`, one of {listing([*endings, *_folder_formats()], 10)}."
        )
    kind = (by_suffix or "c") if format is None else format.strip().lower()
    if kind in _folder_formats() and not by_suffix:
        return kind
    if kind in _folder_formats():
        raise PrunelabError(f"`--format {kind}` writes a folder, and {path} is named like a file of another format.")
    if kind not in endings:
        raise unknown("format", kind, [*endings, *_folder_formats()])
    # OpenVINO finds its weights by the name of the .xml file, and a library knows its own file by the ending.
    needs_ending = kind in ("openvino", *library_formats())
    if (by_suffix and (by_suffix != kind or kind == "c")) or (needs_ending and not by_suffix):
        wanted = "a folder for model.h and model.c" if kind == "c" else f"a {endings[kind]} file"
        raise PrunelabError(f"`--format {kind}` writes {wanted}, and {path} is named like something else.")
    return kind


def check_c_options(kind: str, scales: Quantization | None, name: str, layout: str) -> None:
    check_prefix(name)
    if layout not in get_args(Layout):
        raise unknown("layout", layout, get_args(Layout))
    converter = converter_for(kind, scales)
    has_source = kind == "c" or (converter and converter.fully_integer)
    if (layout != "auto" and kind != "c") or (name != "model" and not has_source):
        raise PrunelabError("`--name` and `--layout` are for `--format c`, and `--name` for TFLite Micro too.")
