"""Export one model of every family in `keras.applications`, with calibrated random weights."""

import argparse
import sys
import tempfile
from pathlib import Path

import keras
from keras import applications

import cnnx
from tools.cases.compare import TOLERANCE, assert_close, list_op_types, open_session
from tools.cases.runner import save_case
from tools.model_zoo import networks

APPLICATION_NAMES = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2
    InceptionV3 MobileNet MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 VGG19
    Xception"""
FAMILIES = {
    name: networks.bind_application(getattr(applications, name))
    for name in APPLICATION_NAMES.split()
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.verify_keras_applications", description=__doc__
    )
    parser.add_argument("names", nargs="*", default=list(FAMILIES), help="default: all")
    parser.add_argument(
        "--keep", type=Path, metavar="DIRECTORY", help="save files for check_runtime_compatibility"
    )
    arguments = parser.parse_args()
    print("| Network | Nodes | Transposes | Result |\n|---|---|---|---|")
    has_failures = False
    for name in arguments.names:
        try:
            row = _verify_application(name, arguments.keep)
        except (cnnx.CnnxError, AssertionError) as error:
            row, has_failures = f"| | {' '.join(str(error).split())}", True
        print(f"| {name} | {row} |", flush=True)
        keras.backend.clear_session()
    sys.exit(has_failures)


def _verify_application(name: str, output_directory: Path | None) -> str:
    """Export and verify `name`, compare it with Keras on another input, and return a table row."""
    model, (image,) = networks.build_network(name, FAMILIES)
    with tempfile.TemporaryDirectory() as directory:
        cnnx.export(model, Path(directory, "model.onnx"))
        content = Path(directory, "model.onnx").read_bytes()
    session = open_session(content)
    feeds = {session.get_inputs()[0].name: image}
    results = session.run(None, feeds)
    assert_close(results, [model(image).numpy()], 10 * TOLERANCE, name)
    if output_directory:
        save_case(output_directory / name, content, feeds, results)
    ops = list_op_types(content)
    return f"{len(ops)} | {ops.count('Transpose')} | verified"


if __name__ == "__main__":
    main()
