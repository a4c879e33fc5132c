"""Train two networks, quantize them, and evaluate every file on the whole test set.

Usage: python -m tools.benchmark.quantized_accuracy MNIST_DIRECTORY FASHION_MNIST_DIRECTORY

The trained networks are cached under .cache/. No quantizer receives a test image.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import cnnx
from models import mnist_cnn
from tools.benchmark import int8_baselines

CACHE = Path(".cache", "trained")
MAX_DROP = 0.5
SAMPLE_COUNT = 4000
BASELINE_SAMPLE_COUNT = 500


def build_mobile_network() -> keras.Model:
    """Build inverted residual blocks with hard-swish and squeeze-and-excitation."""

    def apply_normalized(x, layer, activation="hard_swish"):
        return layers.Activation(activation)(layers.BatchNormalization(momentum=0.9)(layer(x)))

    image = keras.Input((28, 28, 1), name="image")
    x = apply_normalized(image, layers.Conv2D(16, 3, 2, "same", use_bias=False))
    for inner, width, stride in ((32, 16, 1), (48, 32, 2), (96, 32, 1)):
        y = apply_normalized(x, layers.Conv2D(inner, 1, use_bias=False))
        y = apply_normalized(y, layers.DepthwiseConv2D(3, stride, "same", use_bias=False))
        gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
        gate = layers.Conv2D(inner // 4, 1, activation="relu")(gate)
        y = y * layers.Conv2D(inner, 1, activation="hard_sigmoid")(gate)
        y = apply_normalized(y, layers.Conv2D(width, 1, use_bias=False), "linear")
        x = x + y if stride == 1 else y
    x = layers.GlobalAveragePooling2D()(apply_normalized(x, layers.Conv2D(128, 1, use_bias=False)))
    return keras.Model(image, layers.Dense(10, name="logits")(x))


def train_mobile_network(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    model, epochs, batch = build_mobile_network(), 2, 64
    rate = keras.optimizers.schedules.CosineDecay(1e-2, epochs * len(images) // batch)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss)
    model.fit(images, labels, batch, epochs, verbose=0)
    return model


def train_mnist_network(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    model = mnist_cnn.build()
    mnist_cnn.train_model(model, images, labels, step_count=1000)
    return model


NETWORKS = {"mnist_cnn": train_mnist_network, "fashion_mobile": train_mobile_network}


def load_trained_network(name: str, directory: str) -> keras.Model:
    path = CACHE / f"{name}.keras"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        images, labels = mnist_cnn.read_split(directory, "train")
        keras.utils.set_random_seed(0)
        NETWORKS[name](images / 255, labels).save(path)
    return keras.saving.load_model(path)


def predict_with_onnxruntime(path: Path, images: np.ndarray) -> np.ndarray:
    session = cnnx.Session(path, threads=1)
    batches = np.array_split(images, 100)
    return np.concatenate([session.run({"image": x})["logits"].argmax(-1) for x in batches])


def predict_with_litert(path: Path, images: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (input_details,), (output_details,) = (
        interpreter.get_input_details(),
        interpreter.get_output_details(),
    )
    classes = []
    for image in images:
        interpreter.set_tensor(input_details["index"], image[None])
        interpreter.invoke()
        classes.append(interpreter.get_tensor(output_details["index"]).argmax())
    return np.array(classes)


def evaluate_files(name: str, directory: str) -> dict[str, float]:
    """Return the test accuracy of each file, in percent."""
    model = load_trained_network(name, directory)
    images, labels = (array[:SAMPLE_COUNT] for array in mnist_cnn.read_split(directory, "train"))
    test_images, test_labels = mnist_cnn.read_split(directory, "t10k")
    images, test_images = images / 255, test_images / 255
    files = {kind: CACHE / f"{name}.{kind}.onnx" for kind in ("float", "int8", "fp16", "static")}
    cnnx.export(model, files["float"], data=images[:16])
    for kind in ("int8", "fp16"):
        # This measures accuracy, so timing must not decide whether a file is written.
        report = cnnx.quantize(
            files["float"], files[kind], images, labels, to=kind, allow_slower=True, threads=1
        )
        print(f"{name} {kind}: kept in float32: {list(report.kept)}", file=sys.stderr)
    singles = list(images[:BASELINE_SAMPLE_COUNT, None])
    int8_baselines.write_ort_int8(files["float"], files["static"], [{"image": x} for x in singles])
    int8_baselines.write_litert_int8(model, CACHE / f"{name}.tflite", singles)
    classes = {kind: predict_with_onnxruntime(path, test_images) for kind, path in files.items()}
    classes["litert"] = predict_with_litert(CACHE / f"{name}.tflite", test_images)
    return {kind: 100 * np.mean(predicted == test_labels) for kind, predicted in classes.items()}


def main(*directories: str) -> int:
    scores = {
        name: evaluate_files(name, directory)
        for name, directory in zip(NETWORKS, directories, strict=True)
    }
    print("| Network | float | cnnx int8 | cnnx fp16 | `quantize_static` | LiteRT int8 |")
    print("|---|---|---|---|---|---|")
    for name, row in scores.items():
        print(f"| {name} | " + " | ".join(f"{value:.2f}%" for value in row.values()) + " |")
    return int(any(row["float"] - row["int8"] > MAX_DROP for row in scores.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
