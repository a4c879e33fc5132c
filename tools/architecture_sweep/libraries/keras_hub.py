"""The image and text backbones of keras-hub, from small configurations."""

from functools import partial

from tools.architecture_sweep.calibration import VOCABULARY_SIZE

USES_LEGACY_KERAS = False
_LAYERS = {"num_layers": 2, "hidden_dim": 16, "intermediate_dim": 32}
_TEXT = _LAYERS | {"vocabulary_size": VOCABULARY_SIZE}
_MULTI_HEAD = _TEXT | {"num_heads": 2}
_GROUPED_QUERY = _TEXT | {"num_query_heads": 4, "num_key_value_heads": 2}
_IMAGE = {"image_shape": (32, 32, 3)}


def _build_backbone(family: str, **options):
    """Build the backbone of `family`. An `image_encoder` in `options` is a model factory."""
    import keras_hub

    if "image_encoder" in options:
        options["image_encoder"] = options["image_encoder"]()
    return getattr(keras_hub.models, f"{family}Backbone")(**options)


_bind = partial(partial, _build_backbone)
_RESNET_ENCODER = _bind(
    "ResNet",
    input_conv_filters=[64],
    input_conv_kernel_sizes=[7],
    stackwise_num_filters=[64, 32, 48],
    stackwise_num_blocks=[1, 1, 1],
    stackwise_num_strides=[1, 2, 2],
    block_type="basic_block",
)
_MIT_ENCODER = _bind(
    "MiT",
    layerwise_depths=[1, 1],
    num_layers=2,
    layerwise_num_heads=[1, 2],
    layerwise_sr_ratios=[4, 1],
    max_drop_path_rate=0.1,
    layerwise_patch_sizes=[7, 3],
    layerwise_strides=[4, 2],
    hidden_dims=[8, 16],
    **_IMAGE,
)
ARCHITECTURES = {
    "albert": _bind("Albert", embedding_dim=8, **_MULTI_HEAD),
    "bart": _bind("Bart", **_MULTI_HEAD | {"num_layers": 1}),
    "bert": _bind("Bert", **_MULTI_HEAD),
    "bloom": _bind("Bloom", **_MULTI_HEAD),
    "cspnet": _bind(
        "CSPNet",
        stem_filters=8,
        stem_kernel_size=3,
        stem_strides=1,
        stackwise_depth=[1, 1],
        stackwise_strides=[1, 2],
        stackwise_num_filters=[16, 32],
        expand_ratio=(2.0, 1.0),
        block_ratio=(1.0, 0.5),
        bottle_ratio=(0.5, 1.0),
        block_type="dark_block",
        stage_type="csp",
        **_IMAGE,
    ),
    "deberta_v3": _bind("DebertaV3", max_sequence_length=64, bucket_size=8, **_MULTI_HEAD),
    "deeplab_v3": _bind(
        "DeepLabV3",
        image_encoder=_RESNET_ENCODER,
        low_level_feature_key="P2",
        spatial_pyramid_pooling_key="P4",
        dilation_rates=[2, 3],
        upsampling_size=4,
        projection_filters=8,
        **_IMAGE,
    ),
    "dinov2": _bind(
        "DINOV2",
        patch_size=8,
        num_heads=2,
        num_register_tokens=2,
        use_swiglu_ffn=True,
        position_embedding_shape=(32, 32, 3),
        **_LAYERS,
        **_IMAGE,
    ),
    "falcon": _bind("Falcon", num_attention_heads=2, **_TEXT),
    "gemma": _bind(
        "Gemma", head_dim=4, attention_logit_soft_cap=50, use_post_ffw_norm=True, **_GROUPED_QUERY
    ),
    "gpt2": _bind("GPT2", **_MULTI_HEAD),
    "hgnet_v2": _bind(
        "HGNetV2",
        depths=[1, 1],
        embedding_size=16,
        hidden_sizes=[32, 64],
        stem_channels=[3, 8, 16],
        hidden_act="relu",
        use_learnable_affine_block=True,
        stackwise_stage_filters=[[16, 16, 32, 1, 2, 3], [32, 16, 64, 1, 2, 5]],
        apply_downsample=[False, True],
        use_lightweight_conv_block=[False, True],
        **_IMAGE,
    ),
    "llama": _bind("Llama", **_GROUPED_QUERY),
    "mixtral": _bind("Mixtral", num_experts=3, sliding_window=8, **_GROUPED_QUERY),
    "modern_bert": _bind("ModernBert", local_attention_window=8, **_MULTI_HEAD),
    "qwen3": _bind("Qwen3", head_dim=4, **_GROUPED_QUERY),
    "retinanet": _bind(
        "RetinaNet",
        image_encoder=_RESNET_ENCODER,
        min_level=3,
        max_level=4,
        use_p5=False,
        use_fpn_batch_norm=True,
        image_shape=(64, 64, 3),
    ),
    "segformer": _bind("SegFormer", image_encoder=_MIT_ENCODER, projection_filters=16),
    "t5": _bind("T5", **_MULTI_HEAD | {"num_layers": 1}),
    "vit": _bind(
        "ViT", patch_size=8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=32, **_IMAGE
    ),
    "vit_det": _bind(
        "ViTDet",
        hidden_size=16,
        num_heads=2,
        num_layers=2,
        intermediate_dim=32,
        global_attention_layer_indices=[1],
        patch_size=4,
        num_output_channels=8,
        window_size=3,
        **_IMAGE,
    ),
    "whisper": _bind("Whisper", num_mels=8, **_MULTI_HEAD | {"num_layers": 1}),
}
