"""Read segmentation masks: images whose pixel values are class indices."""

import numpy as np
from PIL import Image

from cnnx.errors import CnnxError, summarize_error

# Lossy formats would change the class indices.
_FORMATS = ("PNG", "BMP", "GIF", "PPM", "TIFF")


def read_mask(path: str, height: int, width: int) -> np.ndarray:
    """Return the gray levels or palette indices, resized with nearest-neighbor sampling."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            resized = image.resize((width, height), Image.Resampling.NEAREST)
            mask = np.atleast_3d(np.asarray(resized))
    except Exception as error:  # Pillow's decoders raise many exception types.
        raise CnnxError(
            f"Cannot read the mask {path}: {summarize_error(error).rstrip('.')}. Save it as PNG."
        ) from error
    if mask.shape[2] >= 3 and (mask[..., :3] != mask[..., :1]).any():
        raise CnnxError(f"The mask {path} has colors. Save class indices, as gray or a palette.")
    return mask[..., 0].astype(np.int64)
