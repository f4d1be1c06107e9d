"""Files and in-memory data, turned into splits and the preprocessing that a model needs."""

from prunelab.data.batch import Batch
from prunelab.data.dataset import Data, DataLike, Samples, Splits
from prunelab.data.feed import Feed
from prunelab.data.loading import as_data, load_data
from prunelab.data.preprocessing import ArrayPreprocessing, Preprocessing
from prunelab.data.splitting import SplitRecord, split
from prunelab.data.tables.options import TableOptions

__all__ = [
    "ArrayPreprocessing",
    "Batch",
    "Data",
    "DataLike",
    "Feed",
    "Preprocessing",
    "Samples",
    "SplitRecord",
    "Splits",
    "TableOptions",
    "as_data",
    "load_data",
    "split",
]
