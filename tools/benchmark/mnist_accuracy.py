"""Train models/mnist_cnn.py, export it, and compare the file's test accuracy with Keras's.

Usage: python -m tools.benchmark.mnist_accuracy DIRECTORY
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import cnnx
from models.mnist_cnn import read_split

MIN_ACCURACY = 0.95


def main(directory: str) -> int:
    images, labels = read_split(directory, "t10k")
    with tempfile.TemporaryDirectory() as scratch:
        trained, exported = Path(scratch, "mnist.keras"), Path(scratch, "mnist.onnx")
        command = [sys.executable, "models/mnist_cnn.py", directory, "-o", trained]
        log = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        print(log, end="")
        scores = {"Keras": float(log.split()[-1])}
        cnnx.export(trained, exported, data=images / 255)
        for provider in ("cpu", "reference"):
            logits = cnnx.run(exported, images / 255, provider=provider)["logits"]
            scores[provider] = round(float((logits.argmax(-1) == labels).mean()), 4)
    print(scores)
    return int(len(set(scores.values())) > 1 or scores["Keras"] < MIN_ACCURACY)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
