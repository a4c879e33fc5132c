"""Accumulate the output of `cnnx run`, one batch at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cnnx import Stream
from cnnx.data.results import Results, to_json_values
from cnnx.messages import format_count
from cnnx.tensor_spec import Arrays, format_dtype

_PREVIEW_SAMPLES = 10
_CHUNK_CHARACTERS = 1 << 16


class RunSummary:
    """JSON output holds all samples in memory. Text output is buffered in a temporary file."""

    def __init__(self, stream: Stream, output_path: Path | None, as_json: bool):
        self._stream, self._output_path, self._as_json = stream, output_path, as_json
        self._sample_count = 0
        self._shapes: dict[str, tuple[int | str, ...]] = {}
        self._batches: list[Arrays] = []
        self._files: list[str] = []
        self._top: dict[str, dict[str, list[Any]]] = {}
        self._top_lines = tempfile.SpooledTemporaryFile(  # noqa: SIM115  Closed by `format_lines`.
            1 << 20, "w+", encoding="utf-8", errors="backslashreplace"
        )
        # CSV and JSON files contain the top classes, so the terminal shows only a preview.
        self._lists_all = output_path is None or output_path.suffix.lower() == ".npz"
        for results in stream:
            self._add_results(results)

    def _add_results(self, results: Results) -> None:
        for name, array in results.outputs.items():
            previous_shape = self._shapes.get(name, array.shape[1:])
            pairs = zip(previous_shape, array.shape[1:], strict=False)
            self._shapes[name] = tuple(old if old == new else "?" for old, new in pairs)
        remaining = _PREVIEW_SAMPLES - self._sample_count
        if self._as_json and not self._output_path:
            self._batches.append(results.outputs)
        elif remaining > 0 and not (self._output_path and self._batches):
            self._batches.append({name: y[:remaining] for name, y in results.outputs.items()})
        if self._as_json:
            self._add_to_document(results)
        elif results.top:
            rows = len(results.samples) if self._lists_all else min(remaining, len(results.samples))
            self._top_lines.writelines(_format_ranking(results, row) for row in range(rows))
        self._sample_count += len(results.samples)

    def _add_to_document(self, results: Results) -> None:
        self._files += [sample for sample in results.samples if isinstance(sample, str)]
        for name, (classes, scores, names) in results.top.items():
            fields = {"top_classes": classes.tolist(), "top_scores": to_json_values(scores)}
            for key, rows in (fields | ({"top_names": names} if names else {})).items():
                self._top.setdefault(name, {}).setdefault(key, []).extend(rows)

    def to_dict(self) -> dict[str, Any]:
        outputs = {
            name: {"dtype": dtype, "shape": shape, **self._top.get(name, {})}
            for name, dtype, shape in self._iterate_outputs()
        }
        if self._as_json and not self._output_path:
            for name, array in self._stream.join(self._batches).items():
                if name in outputs:
                    outputs[name]["values"] = to_json_values(array)
                else:  # The array is one sample of an output whose shape varies.
                    entry: dict[str, Any] = outputs[name.rpartition("/")[0]]
                    entry.setdefault("values", []).append(to_json_values(np.asarray(array)))
        return {
            "path": self._output_path and str(self._output_path),
            "samples": self._sample_count,
            "files": self._files,
            "outputs": outputs,
            "skipped": self._stream.skipped,
            "notes": self._stream.notes,
        }

    def format_lines(self) -> Iterator[tuple[str, str]]:
        for name, dtype, shape in self._iterate_outputs():
            yield f"{name}: {dtype}[{', '.join(map(str, shape))}]", "bold"
        is_ranked = self._top_lines.tell() > 0
        with self._top_lines as file:
            file.seek(0)
            while chunk := file.readlines(_CHUNK_CHARACTERS):
                yield "".join(chunk).rstrip("\n"), ""
        if not is_ranked and not self._output_path:
            yield from self._format_preview()
        elif is_ranked and not self._lists_all and self._sample_count > _PREVIEW_SAMPLES:
            yield f"  ... and {self._sample_count - _PREVIEW_SAMPLES:,} more", ""
        yield from ((f"Note: {note}", "yellow") for note in self._stream.notes)
        if self._output_path:
            count = format_count(self._sample_count, "sample")
            yield f"Wrote {self._output_path} ({count})", "bold green"
        yield from ((f"Skipped: {reason}", "bold red") for reason in self._stream.skipped)

    def _iterate_outputs(self) -> Iterator[tuple[str, str, tuple[int | str, ...]]]:
        joined = self._stream.join(self._batches[:1])
        for name, shape in self._shapes.items():
            batch_axis = () if joined[name].ndim == len(shape) else (self._sample_count,)
            yield name, format_dtype(joined[name].dtype), (*batch_axis, *shape)

    def _format_preview(self) -> Iterator[tuple[str, str]]:
        arrays = self._stream.join(self._batches)
        for name, array in arrays.items():
            values = np.array2string(array, precision=4, threshold=200, suppress_small=True)
            yield (f"{name} =\n{values}" if len(arrays) > 1 else values), ""
        if self._sample_count > _PREVIEW_SAMPLES:
            yield f"These are the first {_PREVIEW_SAMPLES} samples. Save all with -o.", "yellow"


def _format_ranking(results: Results, row: int) -> str:
    parts = []
    for output, (classes, scores, names) in results.top.items():
        labels = names[row] if names else [f"class {index}" for index in classes[row]]
        top = (f"{label} ({score:.3f})" for label, score in zip(labels, scores[row], strict=True))
        parts.append((f"{output}: " if len(results.top) > 1 else "") + ", ".join(top))
    sample = results.samples[row]
    return f"  {sample if isinstance(sample, str) else f'sample {sample}'}: {'; '.join(parts)}\n"
