"""Export timm's trained ResNets with PyTorch's own exporter. It downloads their weights."""

import os
from pathlib import Path

EXPORT_DIRECTORY = Path(".cache", "pytorch")
MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k")


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import timm
    import torch

    EXPORT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        torch.onnx.export(
            timm.create_model(name, pretrained=True).eval(),
            (torch.zeros(2, 3, 224, 224),),
            EXPORT_DIRECTORY / f"{name}.onnx",
            dynamic_shapes=({0: "batch"},),
        )


if __name__ == "__main__":
    main()
