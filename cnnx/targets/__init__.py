"""Deployment targets: the passes and kernel properties for each runtime and processor."""

from collections.abc import Mapping

from cnnx.metadata_keys import TARGET_KEY
from cnnx.options import TargetName, parse_choice
from cnnx.targets.cuda import CUDA
from cnnx.targets.portable import PORTABLE
from cnnx.targets.target import Target
from cnnx.targets.web import WEB
from cnnx.targets.x86 import X86

__all__ = ["CUDA", "PORTABLE", "TARGETS", "WEB", "X86", "Target", "get_file_target", "get_target"]

TARGETS = {target.name: target for target in (X86, CUDA, WEB, PORTABLE)}


def get_target(name: str) -> Target:
    return TARGETS[parse_choice(TargetName, "target", name)]


def get_file_target(metadata: Mapping[str, str]) -> Target:
    """Return the target that a file records, or x86 if it records none that this version has."""
    name = metadata.get(TARGET_KEY, "")
    return get_target(name) if name in TargetName else X86
