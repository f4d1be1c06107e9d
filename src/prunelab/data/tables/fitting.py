"""Preprocessing for rows, fitted on the training split."""

import numpy as np
import torch

from prunelab.console import note
from prunelab.data.feed import Feed
from prunelab.data.preprocessing import ArrayPreprocessing
from prunelab.data.samples import Samples
from prunelab.data.tables.columns import ColumnStore
from prunelab.data.tables.packets import PacketStore
from prunelab.data.tables.scaling import (
    HEADER_FEATURES,
    IGNORED,
    PacketPreprocessing,
    TablePreprocessing,
    kept_features,
)

# Standardised, the 1,500 payload bytes drown out the header, and a rarely used one is scaled up hundreds of times.
PAYLOAD_SCALE = 255.0
# The 15 header features get this deviation, since they say more than any 15 payload bytes.
HEADER_DEVIATION = 4.0


def fit_rows(train: Samples, ipv4_only: bool = False, tails: bool = False) -> PacketPreprocessing | TablePreprocessing:
    store = train.store
    if isinstance(store, ColumnStore):
        return store.fit(train.rows.numpy(), tails)
    assert isinstance(store, PacketStore)
    if "addresses" in store.drop:
        note("The addresses are left out, since other networks have others. `--use addresses` keeps them.")
    mean, std = Feed(train, ArrayPreprocessing(), torch.device("cpu")).moments(most=50_000)
    kept = kept_features(store.drop).tolist()
    varies = np.ptp(store.headers[train.rows.numpy()], axis=0) > 0
    scales = (
        (std[i] / HEADER_DEVIATION if varies[i] else IGNORED) if i < HEADER_FEATURES else PAYLOAD_SCALE for i in kept
    )
    return PacketPreprocessing(
        drop=store.drop, ipv4_only=ipv4_only, mean=tuple(mean[i] for i in kept), std=tuple(scales)
    )
