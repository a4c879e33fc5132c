"""Read input data from in-memory arrays, array files, CSV files and images."""

from cnnx.data.array_readers import read_arrays
from cnnx.data.feeds import Batch, Feeds
from cnnx.data.lazy_arrays import Array
from cnnx.data.pixel_scale import PixelScale
from cnnx.data.samples import Data, Samples
from cnnx.metadata_keys import PIXEL_SCALE_KEY

__all__ = [
    "PIXEL_SCALE_KEY",
    "Array",
    "Batch",
    "Data",
    "Feeds",
    "PixelScale",
    "Samples",
    "read_arrays",
]
