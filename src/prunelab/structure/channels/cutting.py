"""From a cut to the edit that makes it."""

from collections import defaultdict

import numpy as np

from prunelab.structure.channels.attributes import new_attributes
from prunelab.structure.channels.groups import ChannelMap
from prunelab.structure.edits.kinds import KeepChannels, Selection


def edit_for(channel_map: ChannelMap, cut: np.ndarray) -> KeepChannels:
    alike: dict[bytes, list[tuple[str, int]]] = defaultdict(list)
    for name, axes in channel_map.deps.tensors.items():
        for axis, ids in axes.items():
            if not (kept := channel_map.kept(ids, cut)).all():
                alike[kept.tobytes()].append((name, axis))
    selections = tuple(Selection.of(np.frombuffer(kept, bool), axes) for kept, axes in alike.items())
    return KeepChannels(selections=selections, attributes=new_attributes(channel_map, cut))
