"""Rows of features before their scaling, as an export takes them."""

import numpy as np
import torch

from prunelab.data.feed import Feed
from prunelab.data.tables.scaling import PacketPreprocessing, kept_features


def raw_features(feed: Feed, places: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Return the unscaled features at these indices among an export's inputs, as (rows, places)."""
    store, chosen = feed.samples.store, torch.tensor(places)
    parts = (store.read(rows, feed.preprocessing).flatten(1)[:, chosen] for rows in feed.samples.rows.split(4096))
    return torch.cat([part.float().cpu() for part in parts]).numpy()


def feature_places(feed: Feed) -> np.ndarray:
    """Return the indices of the model's inputs among the export's."""
    if isinstance(packets := feed.preprocessing, PacketPreprocessing):
        return kept_features(packets.drop)
    return np.arange(feed.example()[0].numel())
