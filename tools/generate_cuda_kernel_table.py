"""Write cnnx/targets/cuda_kernels.txt from docs/OperatorKernels.md of an onnxruntime checkout.

python -m tools.generate_cuda_kernel_table OperatorKernels.md VERSION
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from cnnx.targets.cuda_kernels import DTYPE_NAMES, TABLE_PATH

_MIN_OPSET = 7


def iterate_kernels(document: str) -> Iterator[str]:
    section = document.split("implemented by CUDAExecutionProvider")[1]
    op_type = ""
    for line in section.split("**Operator Domain:**")[1].splitlines()[1:]:
        if len(cells := line.split("|")) != 6:
            continue
        op_type = cells[1] or op_type
        if not (opsets := re.findall(r"\d+", cells[3])):
            continue
        last = "*" if cells[3].endswith("+") else opsets[-1]
        constraints = [
            f"{name}={','.join(n for n in DTYPE_NAMES if f'tensor({n})' in dtypes)}"
            for name, dtypes in re.findall(r"\*\*(\w+)\*\* = ([^<]*)", cells[4])
        ]
        if last == "*" or int(last) >= _MIN_OPSET:
            yield " ".join([op_type, opsets[0], last, *constraints])


if __name__ == "__main__":
    header = (
        f"# The CUDA kernels of onnxruntime {sys.argv[2]}, from docs/OperatorKernels.md (MIT).\n"
        "# Columns: op type, first opset, last opset, and the dtypes of each type constraint.\n"
    )
    kernels = iterate_kernels(Path(sys.argv[1]).read_text("utf-8"))
    TABLE_PATH.write_text(header + "".join(f"{line}\n" for line in kernels), "utf-8")
