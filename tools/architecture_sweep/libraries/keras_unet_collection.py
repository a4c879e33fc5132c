"""The U-Net variants of keras-unet-collection, with three levels."""

from functools import partial

USES_LEGACY_KERAS = True
_FILTERS = [8, 16, 24]


def _build_model(constructor: str, **options):
    from keras_unet_collection import models

    if constructor != "swin_unet_2d":
        options["batch_norm"] = True
    return getattr(models, constructor)((32, 32, 3), n_labels=3, **options)


_bind = partial(partial, _build_model)
_SINGLE_STACKS = {"stack_num_down": 1, "stack_num_up": 1}
ARCHITECTURES = {
    "attention_unet": _bind("att_unet_2d", filter_num=_FILTERS, **_SINGLE_STACKS),
    "r2_unet": _bind("r2_unet_2d", filter_num=_FILTERS[:2], **_SINGLE_STACKS),
    "resunet_a": _bind(
        "resunet_a_2d", filter_num=_FILTERS, dilation_num=[1, 3], aspp_num_down=16, aspp_num_up=8
    ),
    "swin_unet": _bind(
        "swin_unet_2d",
        filter_num_begin=16,
        depth=2,
        stack_num_down=2,
        stack_num_up=1,
        patch_size=(2, 2),
        num_heads=[2, 2],
        window_size=[4, 2],
        num_mlp=32,
    ),
    "transunet": _bind(
        "transunet_2d",
        filter_num=_FILTERS,
        embed_dim=16,
        num_mlp=32,
        num_heads=2,
        num_transformer=1,
        **_SINGLE_STACKS,
    ),
    "u2net": _bind("u2net_2d", filter_num_down=[8, 16], filter_4f_num=[16], filter_4f_mid_num=[8]),
    "unet_3plus": _bind(
        "unet_3plus_2d", filter_num_down=_FILTERS, deep_supervision=True, **_SINGLE_STACKS
    ),
    "unet_plus_plus": _bind(
        "unet_plus_2d", filter_num=_FILTERS, unpool="nearest", **_SINGLE_STACKS
    ),
    "vnet": _bind(
        "vnet_2d", filter_num=_FILTERS, res_num_max=2, activation="PReLU", pool=False, unpool=False
    ),
}
