"""Train digits.keras, the README's example model, and write sample_digits.npy.

python models/train_digits.py DIRECTORY    # DIRECTORY contains MNIST's IDX files.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers
from mnist_cnn import compute_accuracy, read_split

OUTPUT_DIRECTORY = Path(__file__).parent


def build():
    x = image = keras.Input((28, 28, 1), name="image")
    x = layers.Rescaling(1 / 255)(x)
    for filters in (16, 32):
        x = layers.BatchNormalization()(layers.Conv2D(filters, 3, use_bias=False)(x))
        x = layers.MaxPooling2D()(layers.ReLU()(x))
    x = layers.Dropout(0.25)(layers.Flatten()(x))
    return keras.Model(image, layers.Dense(10, activation="softmax", name="digit")(x))


def main(directory):
    keras.utils.set_random_seed(0)
    model = build()
    # This model shares the layers, but has no optimizer state to save.
    inference_model = keras.Model(model.input, model.output)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(*read_split(directory, "train"), batch_size=128, epochs=3, verbose=2)
    inference_model.save(OUTPUT_DIRECTORY / "digits.keras")
    images, labels = read_split(directory, "t10k")
    print(f"test accuracy {compute_accuracy(model, images, labels):.4f}")
    sample_indices = [np.argmax(labels == digit) for digit in range(10)]
    np.save(OUTPUT_DIRECTORY / "sample_digits.npy", images[sample_indices].astype("uint8"))


if __name__ == "__main__":
    main(sys.argv[1])
