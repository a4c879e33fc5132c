"""Run one file in one runtime. This script needs only NumPy and that runtime.

python run_model.py opencv|openvino|onnxruntime MODEL.onnx INPUT.npy OUTPUT.npy
"""

import sys

import numpy as np


def run_opencv(path: str, x: np.ndarray) -> np.ndarray:
    import cv2

    network = cv2.dnn.readNetFromONNX(path)
    network.setInput(cv2.Mat(x, wrap_channels=False))  # Otherwise three axes would be an image.
    return network.forward()


def run_openvino(path: str, x: np.ndarray) -> np.ndarray:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(path, "CPU", config)(x)[0]


def run_onnxruntime(path: str, x: np.ndarray) -> np.ndarray:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: x})[0]


RUNNERS = {"opencv": run_opencv, "openvino": run_openvino, "onnxruntime": run_onnxruntime}

if __name__ == "__main__":
    runtime, model_path, input_path, output_path = sys.argv[1:]
    np.save(output_path, RUNNERS[runtime](model_path, np.load(input_path)))
