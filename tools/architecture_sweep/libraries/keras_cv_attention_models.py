"""The families of keras-cv-attention-models, with narrow stages of one or two blocks."""

import importlib
from functools import partial

USES_LEGACY_KERAS = True
_WIDTHS = [16, 32, 48, 64]
_DEPTHS = {"num_blocks": [1, 1, 1, 1]}
_STAGES = _DEPTHS | {"out_channels": _WIDTHS}
_BOTTLENECK_STAGES = _DEPTHS | {"out_channels": [32, 64, 128, 128], "stem_width": 16}
_HEADS = {"num_heads": [1, 2, 2, 4]}


def _build_model(constructor_path: str, image_size: int = 64, **options):
    module_name, constructor = constructor_path.rsplit(".", 1)
    module = importlib.import_module(f"keras_cv_attention_models.{module_name}")
    options = {"num_classes": 10, "pretrained": None} | options
    return getattr(module, constructor)(input_shape=(image_size, image_size, 3), **options)


def _build_efficientdet():
    # The default backbone downloads its weights.
    backbone = _build_model("cspnext.CSPNeXt", 128, num_classes=0, stem_width=16, **_STAGES)
    return _build_model(
        "efficientdet.EfficientDet",
        128,
        backbone=backbone,
        features_pick=[-3, -2, -1],
        fpn_depth=1,
        head_depth=1,
        num_channels=16,
    )


_bind = partial(partial, _build_model)
ARCHITECTURES = {
    "botnet": _bind("botnet.BotNet", **_BOTTLENECK_STAGES),
    "cmt": _bind("cmt.CMT", **_STAGES),
    "coatnet": _bind("coatnet.CoAtNet", stem_width=16, head_dimension=16, **_STAGES),
    "cotnet": _bind("cotnet.CotNet", num_blocks=[1, 1], out_channels=[64, 128], stem_width=16),
    "cspnext": _bind("cspnext.CSPNeXt", stem_width=16, **_STAGES),
    "edgenext": _bind("edgenext.EdgeNeXt", **_STAGES),
    "efficientdet": _build_efficientdet,
    "efficientformer": _bind("efficientformer.EfficientFormer", **_STAGES),
    "efficientformer_v2": _bind("efficientformer.EfficientFormerV2", **_STAGES),
    "efficientvit_b": _bind("efficientvit.EfficientViT_B", output_filters=[32, 32], **_STAGES),
    "efficientvit_m": _bind(
        "efficientvit.EfficientViT_M", num_blocks=[1, 1], out_channels=[32, 64], num_heads=2
    ),
    "fasternet": _bind("fasternet.FasterNet", embed_dim=16, **_DEPTHS),
    "fastvit": _bind("fastvit.FastViT", out_channels=[16, 32, 64, 128], **_DEPTHS),
    "gcvit": _bind("gcvit.GCViT", num_blocks=[2, 1], num_heads=[1, 2], embed_dim=16),
    "ghostnet_v2": _bind(
        "ghostnet.GhostNetV2",
        kernel_sizes=[3, 3, 5],
        first_ghost_channels=[16, 48, 72],
        out_channels=[16, 24, 40],
        se_ratios=[0, 0, 0.25],
        strides=[1, 2, 2],
    ),
    "gmlp": _bind(
        "mlp_family.gated_mlp.GMLP", num_blocks=2, patch_size=16, stem_width=32, channels_mlp_dim=64
    ),
    "halonet": _bind(
        "aotnet.AotNet",
        attn_types=[None, None, "halo", "halo"],
        attn_params={"block_size": 2, "halo_size": 1, "num_heads": 2},
        **_BOTTLENECK_STAGES,
    ),
    "hornet": _bind("hornet.HorNet", embed_dim=16, **_DEPTHS),
    "inceptionnext": _bind("inceptionnext.InceptionNeXt", embed_dims=_WIDTHS, **_DEPTHS),
    "lcnet": _bind(
        "mobilenetv3_family.lcnet.LCNet", num_blocks=[1] * 6, out_channels=[16, 16, 32, 32, 48, 64]
    ),
    "levit": _bind(
        "levit.LeViT",
        patch_channel=32,
        out_channels=[48, 48],
        num_heads=[2, 2],
        depthes=[1, 1],
        key_dims=[8, 8],
        attn_ratios=[2, 2],
        mlp_ratios=[2, 2],
        strides=[2, 0],
    ),
    "maxvit": _bind("maxvit.MaxViT", num_blocks=[1, 1], out_channels=[32, 64], stem_width=16),
    "moganet": _bind("moganet.MogaNet", num_blocks=[1, 1], out_channels=[16, 32]),
    "nat": _bind("nat.NAT", num_blocks=[1, 1], out_channels=[16, 32], num_heads=[1, 2]),
    "nfnet": _bind(
        "nfnets.NormFreeNet", num_blocks=[1, 1], out_channels=[32, 64], stem_width=32, group_size=8
    ),
    "pvt_v2": _bind("pvt.PyramidVisionTransformerV2", embed_dims=_WIDTHS, **_DEPTHS, **_HEADS),
    "regnet_y": _bind("resnet_family.regnet.RegNetY", group_size=8, **_STAGES),
    "repvit": _bind("repvit.RepViT", num_blocks=[2, 2], out_channels=[16, 32]),
    "resnest": _bind("resnest.ResNest", **_BOTTLENECK_STAGES),
    "swin_v2": _bind(
        "swin_transformer_v2.SwinTransformerV2",
        num_blocks=[2, 1],
        num_heads=[1, 2],
        embed_dim=16,
        window_size=4,
    ),
    "tinyvit": _bind("tinyvit.TinyViT", **_STAGES, **_HEADS),
    "uniformer": _bind("uniformer.Uniformer", head_dimension=16, **_STAGES),
    "vanillanet": _bind("vanillanet.VanillaNet", out_channels=[32, 48, 64], stem_width=16),
    "volo": _bind(
        "volo.VOLO",
        num_blocks=[1, 1],
        embed_dims=[16, 32],
        num_heads=[2, 2],
        mlp_ratios=[2, 2],
        stem_hidden_dim=16,
    ),
    "wave_mlp": _bind("mlp_family.wave_mlp.WaveMLP", num_blocks=[1, 1], out_channels=[16, 32]),
    "yolov7": _bind("yolov7.YOLOV7_Tiny"),
    "yolox": _bind("yolox.YOLOX", depth_mul=0.1, width_mul=0.125),
}
