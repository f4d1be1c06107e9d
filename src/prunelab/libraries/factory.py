"""The user's own models: `file.py:factory`, and any module that no other library made.

A factory runs only where the user names it, and never because an artifact does.
"""

import sys
from contextlib import nullcontext
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from prunelab.libraries.library import Library, ModelSpec, OpenedModel, Opening
from prunelab.support.errors import PrunelabError, explained, unknown


class Factory(Library):
    runs_code = True
    only_classifiers = False

    @property
    def forms(self) -> list[str]:
        return ["file.py:factory"]

    def has_name(self, name: str) -> bool:
        return is_factory(name)

    def around_path(self, name: str) -> tuple[str, str, str]:
        file, _, function = name.rpartition(":")
        return "", file, f":{function}"

    def open(self, name: str, opening: Opening) -> OpenedModel:
        # The label leaves out the user's folders.
        label = name.replace("\\", "/").rpartition("/")[2]
        opened = OpenedModel(from_factory(name), ModelSpec(name=label, custom=True), trained=False)
        return opened.with_weights(opening.checkpoint)

    def build(self, spec: ModelSpec) -> nn.Module:
        raise PrunelabError(f"Unknown model {spec.name!r}. An artifact never runs code; name the model with `--base`.")

    def made(self, model: nn.Module) -> bool:
        """Return False: a module is the user's own only because no library made it."""
        return False

    def is_trained(self, name: str, opened: OpenedModel, opening: Opening, seed: int) -> bool:
        """A factory may load weights itself. Those are the same under another seed, and random ones are not."""
        if opened.trained or not opening.pretrained:
            return opened.trained
        # A factory that seeds itself may be made for `train` to start from, which asks for a new head. To other
        # commands it is one particular model.
        own_seeding = mock.patch("torch.manual_seed") if opening.new_head else nullcontext()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed + 1)
            with own_seeding:
                again = dict(from_factory(name).named_parameters())
        # Biases, norms and gates often start as constants.
        matrices = {key: each for key, each in opened.model.named_parameters() if not is_lazy(each) and each.ndim > 1}
        return any(each.min() < each.max() and each.equal(again[key]) for key, each in matrices.items())


def from_factory(name: str) -> nn.Module:
    """Run `file.py` and call its `factory` without arguments."""
    file, _, function = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = spec_from_file_location(f"_prunelab_factory_{path.stem}", path)
    if not is_factory(name) or not path.is_file() or spec is None or spec.loader is None:
        raise PrunelabError(f"{name!r} does not name a function in an existing file. Write file.py:factory.")
    module = module_from_spec(spec)
    sys.modules[spec.name] = module
    # The file may import its neighbours, as it could if it were run as a script.
    sys.path.insert(0, str(path.parent))
    try:
        with explained(f"{name} failed"):
            spec.loader.exec_module(module)
            if not hasattr(module, function):
                public = [each for each in vars(module) if not each.startswith("_")]
                raise unknown(f"factory in {file}:", function, public)
            model = getattr(module, function)()
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(model, nn.Module):
        raise PrunelabError(f"{name} returned a {type(model).__name__}. It must return an nn.Module.")
    return model


def is_factory(name: str) -> bool:
    return name.rpartition(":")[0].lower().endswith(".py")
