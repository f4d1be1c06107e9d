"""Edits: plain data that changes a model's shape. Each addresses the model that the one before left."""

import math
from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field
from torch import nn

from prunelab.errors import PrunelabError


class RemoveBlock(BaseModel):
    """Take a residual block out, in one of three ways.

    `identity` puts nn.Identity in its place. `delete` takes it out of its Sequential or ModuleList, which
    renumbers the later entries. `branch` is for a sum written in the parent's forward: the modules of the
    branch become identities, and the last of them gives zeros.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Literal["remove_block"] = "remove_block"
    modules: tuple[str, ...] = Field(min_length=1)
    how: Literal["identity", "delete", "branch"] = "identity"

    def apply(self, model: nn.Module) -> nn.Module:
        for name in self.modules:
            module = submodule(model, name)
            path, _, key = name.rpartition(".")
            parent = model.get_submodule(path)
            if self.how != "delete":
                zeros = self.how == "branch" and name == self.modules[-1]
                stand_in = nn.Threshold(math.inf, 0.0) if zeros else nn.Identity()
                parent.add_module(key, stand_in.train(module.training))
            elif isinstance(parent, nn.Sequential | nn.ModuleList) and key.isdigit():
                owner = model.get_submodule(path.rpartition(".")[0])
                if vars(owner).get("num_layers") == len(parent):
                    vars(owner)["num_layers"] -= 1
                del parent[list(parent).index(module)]
            else:
                raise PrunelabError(f"{name} is not an entry of a list of modules, so it cannot be deleted.")
        return model


Edit: TypeAlias = Annotated[RemoveBlock, Field(discriminator="kind")]


def submodule(model: nn.Module, name: str) -> nn.Module:
    """Looks only among registered modules: a stored name must not reach other attributes."""
    module: nn.Module | None = model
    for key in name.split("."):
        module = None if module is None else module._modules.get(key)
    if module is None:
        raise PrunelabError(f"The model has no module {name!r}.")
    return module
