"""The classic two-convolution digit classifier, from pixel values in 0..1 to logits.

python models/mnist_cnn.py DIRECTORY    # Trains on MNIST's IDX files; saves mnist_cnn.keras.
cnnx export mnist_cnn.keras
cnnx export models/mnist_cnn.py         # Exports the same network, untrained.
"""

import argparse
import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers

import cnnx

BATCH_SIZE = 50


def build():
    def create_initializers():
        return {
            "kernel_initializer": keras.initializers.TruncatedNormal(stddev=0.1),
            "bias_initializer": keras.initializers.Constant(0.1),
        }

    return keras.Sequential(
        [
            keras.Input((28, 28, 1), name="image"),
            layers.Conv2D(32, 5, padding="same", activation="relu", **create_initializers()),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 5, padding="same", activation="relu", **create_initializers()),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(1024, activation="relu", **create_initializers()),
            layers.Dropout(0.5),
            layers.Dense(10, name="logits", **create_initializers()),
        ]
    )


def read_split(directory, split):
    """Return the images, in 0..255, and the labels of `split`, which is "train" or "t10k"."""
    arrays = []
    for kind in ("images", "labels"):
        paths = sorted(path for path in Path(directory).glob(f"{split}-{kind}*") if path.is_file())
        if not paths:
            raise cnnx.CnnxError(f"{directory} has no {split}-{kind} file. Pass MNIST's directory.")
        arrays.append(cnnx.read_arrays(paths[0]))
    return arrays[0][..., None].astype("float32"), arrays[1]


def compute_accuracy(model, images, labels):
    """Return the top-1 accuracy of `model` in inference mode, with dropout disabled."""
    return np.mean(model.predict(images, batch_size=500, verbose=0).argmax(-1) == labels)


def train_model(model, images, labels, step_count):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss)
    order = np.random.permutation(len(images))
    for step in range(step_count):
        batch = order.take(range(step * BATCH_SIZE, (step + 1) * BATCH_SIZE), mode="wrap")
        if step % 100 == 0:
            accuracy = compute_accuracy(model, images[batch], labels[batch])
            print(f"step {step}: training accuracy {accuracy:.2f}", flush=True)
        model.train_on_batch(images[batch], labels[batch])


def main():
    parser = argparse.ArgumentParser(description="Train the digit classifier on MNIST.")
    parser.add_argument("directory", help="contains the four IDX files, gzipped or not")
    parser.add_argument("-o", "--output", default="mnist_cnn.keras")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    try:
        images, labels = read_split(options.directory, "train")
        test_images, test_labels = read_split(options.directory, "t10k")
    except cnnx.CnnxError as error:
        sys.exit(str(error))
    keras.utils.set_random_seed(0)
    model = build()
    train_model(model, images / 255, labels, options.steps)
    model.save(options.output)
    print(f"test accuracy {compute_accuracy(model, test_images / 255, test_labels):.4f}")


if __name__ == "__main__":
    main()
