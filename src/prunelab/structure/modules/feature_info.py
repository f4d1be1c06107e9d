"""The widths that a timm model lists in `feature_info`, which necks and decoders are built from."""

from typing import Any

from torch import nn

from prunelab.data.batch import Inputs
from prunelab.structure.modules.running import record_calls


def feature_entries(model: nn.Module) -> list[tuple[str, dict[str, Any]]]:
    """Return each `feature_info` entry, with the name of the module that lists it."""
    found: list[tuple[str, dict[str, Any]]] = []
    for name, module in model.named_modules():
        info = vars(module).get("feature_info")
        # A backbone made with `features_only` wraps the list in an object.
        entries = getattr(info, "info", info)
        if isinstance(entries, list):
            found += [(name, e) for e in entries if isinstance(e, dict) and {"module", "num_chs"} <= e.keys()]
    return found


def refresh_feature_info(model: nn.Module, example: Inputs) -> None:
    """Set each listed width to the one that a forward pass shows."""
    entries = feature_entries(model)
    calls = {call.name: call for call in record_calls(model, example)} if entries else {}
    for owner, entry in entries:
        # `features_only` also flattens the Sequentials, and joins the names with an underscore.
        names = (f"{owner}.{name}".lstrip(".") for name in (entry["module"], entry["module"].replace(".", "_")))
        call = next((calls[name] for name in names if name in calls), None)
        if call is None:
            continue
        features = call.input if entry.get("hook_type") == "forward_pre" else call.output
        if features is not None:
            layout = getattr(model.get_submodule(owner), "output_fmt", "NCHW")
            entry["num_chs"] = features.shape[1 if features.ndim == 4 and layout != "NHWC" else -1]
