"""The allow-list of TensorFlow ops that all source formats share."""

from importlib.resources import files

_LINES = files(__package__).joinpath("allowed_ops.txt").read_text("utf-8").splitlines()
ALLOWED_OPS = frozenset(op for line in _LINES if not line.startswith("#") for op in line.split())
