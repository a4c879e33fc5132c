"""Helpers on onnx-ir that translation, the passes and verification share."""

OPSET = 18
IR_VERSION = 8

# In `Value.meta`: the 16-bit dtype to which the source rounds this float32 value.
SOURCE_DTYPE_KEY = "cnnx.source_dtype"
# In `Value.meta`: the value is a feature map resampled at coordinates computed in float32.
RESAMPLED_KEY = "cnnx.resampled"
