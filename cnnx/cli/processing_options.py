"""The flags with which export and optimize add preprocessing and post-processing to a file."""

from pathlib import Path
from typing import Annotated

from typer import Option

ImageInput = Annotated[
    bool, Option("--image-input", help="Take uint8 images of any size, and resize and scale them.")
]
Resize = Annotated[
    str | None,
    Option(metavar="MODE", help="stretch (the default), center-crop or letterbox."),
]
Interpolation = Annotated[
    str | None,
    Option(metavar="METHOD", help="antialiased (the default), bilinear or nearest."),
]
Softmax = Annotated[
    bool, Option("--softmax", help="Apply a softmax, unless the scores are probabilities.")
]
Top = Annotated[
    int | None, Option(min=1, metavar="K", help="Output the K best scores and their indices.")
]
Classes = Annotated[
    Path | None, Option(metavar="FILE", help="Add the output labels, with these class names.")
]
Rename = Annotated[
    list[str] | None, Option(metavar="OLD=NEW", help="Rename an input or an output.")
]
