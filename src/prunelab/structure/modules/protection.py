"""Which modules the user's `--protect` patterns name."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from prunelab.errors import PrunelabError, listing


def protected_modules(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """Return the modules whose names match a shell-style pattern, and all inside them."""
    named = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if name]
    protected: set[nn.Module] = set()
    for pattern in patterns:
        matches = [module for name, module in named if fnmatchcase(name, pattern)]
        if not matches:
            raise PrunelabError(
                f"`--protect {pattern}` matches no layer. Names look like {listing((n for n, _ in named), 6)}; "
                "`prunelab inspect` lists them all."
            )
        protected.update(module for match in matches for module in match.modules())
    return protected
