"""The decoders of segmentation-models, on encoders of image-classifiers."""

import os
from functools import partial

USES_LEGACY_KERAS = True


def _build_model(decoder: str, encoder: str, image_size: int = 64, **options):
    os.environ["SM_FRAMEWORK"] = "tf.keras"
    import segmentation_models

    input_shape = (image_size, image_size, 3)
    constructor = getattr(segmentation_models, decoder)
    return constructor(encoder, input_shape=input_shape, encoder_weights=None, **options)


_bind = partial(partial, _build_model)
ARCHITECTURES = {
    "fpn": _bind("FPN", "resnet18", classes=3, pyramid_block_filters=16),
    "linknet": _bind("Linknet", "resnet18", decoder_block_type="transpose"),
    "pspnet": _bind("PSPNet", "seresnet18", 48, classes=3, psp_conv_filters=16),
}
