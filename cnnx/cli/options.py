"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SOURCE_HELP = (
    "A Keras file (.keras, .h5, JSON), KerasHub preset, SavedModel, frozen graph, checkpoint, "
    "TFLite file or TensorFlow.js model, or file.py[:function], whose build() returns the model."
)
Model = Annotated[Path, Argument(metavar="MODEL.onnx", help="An ONNX file.", show_default=False)]
Output = Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]

Inputs = Annotated[str | None, Option(metavar="A,B", help="Use these tensors or layers as inputs.")]
Outputs = Annotated[str | None, Option(metavar="C,D", help="Use these as outputs.")]
Shape = Annotated[
    list[str] | None,
    Option(metavar="NAME=N,224,224,3", help="An input's shape; a name marks a dynamic axis."),
]
Set = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="Make an input constant: keep_prob=1.")
]
Signature = Annotated[
    str | None, Option(metavar="KEY", help="The signature of a SavedModel or TFLite file.")
]
Nchw = Annotated[bool, Option("--nchw", help="Make 4-D inputs and outputs channels-first.")]
CallOnly = Annotated[
    bool, Option("--call-only", help="Omit a Keras model's preprocessor and predict_step.")
]
Weights = Annotated[Path | None, Option(help="A weights file or checkpoint.", readable=False)]
CustomObjects = Annotated[
    Path | None, Option(metavar="FILE.py", help="Run this file, which defines custom layers.")
]
Trust = Annotated[bool, Option("--trust", help="Allow the model file to run arbitrary code.")]

Data = Annotated[Path | None, Option(help="Verify on these samples instead of generated inputs.")]
Seed = Annotated[int, Option(min=0, help="The seed of the generated inputs.")]
PixelScale = Annotated[
    str | None,
    Option(
        metavar="SCALE",
        help="The model's input scale for pixels in 0..255: a range (0..1, -1..1, 0..255), "
        "a factor (1/255), or the ImageNet normalization torch or caffe.",
    ),
]
Size = Annotated[
    int | None,
    Option(
        min=1,
        metavar="N",
        help="The size of dynamic axes after the batch. Default: the network's, or 224.",
    ),
]
Metric = Annotated[
    str, Option(metavar="auto|top1|relative", help="The metric of unlabeled quantized outputs.")
]
Report = Annotated[Path | None, Option(metavar="R.html", help="Write an HTML report.")]
Repro = Annotated[
    Path | None, Option(metavar="BUG.onnx", help="Save a failing subgraph with its inputs.")
]

Provider = Annotated[
    str, Option(metavar="cpu|cuda|tensorrt", help="onnxruntime's execution provider.")
]
Threads = Annotated[int | None, Option(min=1, metavar="N", help="Threads to use. Default: all.")]
Tf32 = Annotated[bool, Option("--tf32", help="On CUDA, allow TF32: faster, with about 3 digits.")]
Tune = Annotated[bool, Option("--tune", help="Time more rewrites here, and keep the faster ones.")]
TuneBatch = Annotated[
    int | None, Option(min=1, metavar="N", help="The batch size to tune for. Default: 1.")
]
_TARGETS = "x86|cuda|web|portable"
Target = Annotated[str, Option(metavar=_TARGETS, help="The runtime to optimize for.")]
FileTarget = Annotated[
    str | None,
    Option(metavar=_TARGETS, help="The runtime to optimize for. Default: the file's, or x86."),
]
