"""Trace Keras 3's CenterCrop so that dynamic and static image sizes give the same result.

Keras upscales a static image that is smaller than the crop. Its dynamic trace omits that branch.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import tensorflow as tf


def get_center_crop_call(layer: Any, keras: ModuleType) -> Callable[..., Any] | None:
    if keras.__name__ != "keras" or not isinstance(layer, keras.layers.CenterCrop):
        return None
    is_overridden = type(layer).call is not keras.layers.CenterCrop.call
    return None if is_overridden else partial(_crop_or_resize, layer, layer.call, keras)


def _crop_or_resize(
    layer: Any, crop: Callable[..., Any], keras: ModuleType, data: Any, **options: Any
) -> Any:
    data_format = layer.data_format
    axes = (-2, -1) if data_format == "channels_first" else (-3, -2)
    if not tf.is_tensor(data) or all(data.shape[axis] is not None for axis in axes):
        return crop(data, **options)
    size = layer.height, layer.width
    shape = data.shape.as_list()
    shape[axes[0]], shape[axes[1]] = size
    height, width = (tf.shape(data)[axis] for axis in axes)

    def resize_images() -> Any:
        images = tf.cast(data, layer.compute_dtype)
        resized = keras.preprocessing.image.smart_resize(images, size, data_format=data_format)
        return tf.cast(resized, layer.compute_dtype)

    can_crop = (height >= size[0]) & (width >= size[1])
    return tf.ensure_shape(tf.cond(can_crop, lambda: crop(data, **options), resize_images), shape)
