"""The metadata keys in the files that cnnx writes. They are part of the file format."""

SOURCE_KEY = "cnnx.source"  # The source's format.
SELECTION_KEY = "cnnx.selection"  # The options that selected the signature, as JSON.
TARGET_KEY = "cnnx.target"  # The deployment target.
PIXEL_SCALE_KEY = "cnnx.pixel_scale"
STATE_KEY = "cnnx.state"  # The inputs and outputs that carry state between calls, as JSON.
QUANTIZATION_KEY = "cnnx.quantization"  # The accuracy budget, as JSON.
TUNED_FOR_KEY = "cnnx.tuned_for"  # The CPU, thread count and batch size.
TUNED_KEY = "cnnx.tuned"  # A description of the rewrites that tuning applied, if any.
CUDA_OPTIONS_KEY = "cnnx.cuda_options"  # The provider options that tuning selected, as JSON.
REWRITE_NOISE_KEY = "cnnx.rewrite_noise"  # The maximum relative error of a tuning rewrite.
REWRITTEN_LAYERS_KEY = "cnnx.rewritten_layers"  # The layers that have that error, as JSON.
DIRECT_GRAPH_KEY = "cnnx.direct_graph"  # The graph before its layers were expanded, compressed.
ORIGINS_KEY = "cnnx.origins"  # The source tensor and layout of each value, as JSON.
PROCESSING_KEY = "cnnx.processing"  # The preprocessing and post-processing steps, as JSON.
