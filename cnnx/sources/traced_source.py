"""The common representation of all source formats: an inference graph and the original model."""

import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.source_protocol import LayerActivation
from cnnx.sources import activation_capture as capture
from cnnx.sources.io_names import deduplicate_names, make_input_specs, make_output_spec
from cnnx.sources.kernel_substitution import Substitutions, format_substitutions, has_faulty_kernel
from cnnx.sources.load_options import SignatureOptions
from cnnx.sources.narrow_weights import NarrowWeight, WeightKey
from cnnx.sources.signature_overrides import ModelFunction, SignatureAdapter
from cnnx.sources.substituted_function import SubstitutedFunction
from cnnx.sources.tensor_evaluation import evaluate_tensor
from cnnx.sources.variables import find_assigned_inputs
from cnnx.state import StateVariable
from cnnx.strings import to_string_array
from cnnx.tensor_spec import Arrays, TensorSpec

_RANK_PRESERVING_OPS = ("Identity", "Cast", "Add", "AddV2", "Sub", "Mul", "RealDiv", "ReverseV2")
_MISSING_KERNEL = re.compile(r"only supports (the )?ND?HWC|do not yet support dilation")


@dataclass
class TracedSource:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    function: Any  # A concrete function from flat inputs to flat outputs.
    original: Callable[..., Sequence[Any]]  # The same mapping, computed by the unmodified model.
    description: str
    layers: Mapping[tf.Operation, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    narrow_weights: Mapping[WeightKey, NarrowWeight] = field(default_factory=dict)
    keras_model: Any = None  # The Keras model that `original` calls, if any.
    # Inside this context, `original` appends each Keras layer's outputs to the yielded list.
    record_layer_outputs: Callable[[], AbstractContextManager[Any]] = nullcontext
    call_only_advice: str = ""  # How to export the model without the steps of its `predict`.
    compiled: Callable[..., Sequence[Any]] | None = None  # `original` as a graph, built lazily.
    is_original_graph: bool = False  # Whether `original` calls a tf.function.
    substitutions: Substitutions = field(default_factory=set)  # Filled when `original` runs.
    # The substituted function for each set of input shapes, and the layer paths that it records.
    substituted_functions: dict[Any, Any] = field(default_factory=dict, repr=False)
    state: tuple[StateVariable, ...] = ()  # The last `inputs` and `outputs`; see `expose_state`.
    # For a saved graph: load it again, after rewriting its GraphDef with the given function.
    retrace_graph: Callable[[Callable[[Any], Any]], TracedSource] | None = None

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        return self._run(feeds, None)

    def _run(self, feeds: Mapping[str, np.ndarray], calls: capture.Calls | None) -> Arrays:
        """Return the outputs, and append the outputs of the Keras layers to `calls`."""
        inputs = zip(self.inputs, self.function.inputs[: len(self.inputs)], strict=True)
        try:
            # A GPU would compute in TF32, which is too imprecise for a float32 reference.
            with tf.device("/CPU:0"), self._preserve_variables(), _get_graph_scope():
                tensors = [tf.cast(feeds[spec.name], x.dtype) for spec, x in inputs]
                results = self._call_original(tensors, calls)
                if self._has_unchecked_broadcast:
                    deque(capture.capture_op_outputs(self.function, tensors), maxlen=0)
        except Exception as error:
            cause = summarize_error(error)
            raise CnnxError(f"The source model rejects its input: {cause}") from error
        pairs = zip(self.outputs, results, strict=True)
        return {spec.name: _to_array(result, spec) for spec, result in pairs}

    def _call_original(
        self, tensors: Sequence[tf.Tensor], calls: capture.Calls | None
    ) -> Sequence[Any]:
        if self.compiled is None:
            try:
                if self._needs_substitutes:
                    return self._call_substituted(tensors, calls)
                with nullcontext([]) if calls is None else self.record_layer_outputs() as recorded:
                    results = self.original(*tensors)
                if calls is not None:
                    calls += recorded
                if not self._needs_graph_optimizer(results):
                    return results
                self.compiled = tf.function(self.original, autograph=False)
            except tf.errors.OpError as error:
                # Some CPU kernels exist only in XLA and in oneDNN, which is slow without AVX-512.
                if not _MISSING_KERNEL.search(error.message):
                    raise
                self.compiled = tf.function(self.original, autograph=False, jit_compile=True)
        return self.compiled(*tensors)

    @cached_property
    def _has_unchecked_broadcast(self) -> bool:
        return capture.has_unchecked_broadcast(self.function.graph)

    @cached_property
    def _needs_substitutes(self) -> bool:
        is_traceable = self.is_original_graph or self.keras_model is not None
        return is_traceable and has_faulty_kernel(self.function.graph)

    def _call_substituted(
        self, tensors: Sequence[tf.Tensor], calls: capture.Calls | None
    ) -> Sequence[Any]:
        key = calls is None, *(tuple(x.shape) for x in tensors)
        if key not in self.substituted_functions:
            paths: list[str] = []

            def call_and_record(*inputs: tf.Tensor) -> Any:
                with self.record_layer_outputs() as recorded:
                    results = self.original(*inputs)
                recorded = [] if calls is None else recorded
                paths[:] = [path for path, _ in recorded]
                return results, [outputs for _, outputs in recorded]

            self.substituted_functions[key] = SubstitutedFunction(call_and_record, tensors), paths
        function, paths = self.substituted_functions[key]
        results, layer_outputs = function(*tensors)
        self.substitutions |= function.substitutions
        if calls is not None:
            calls += zip(paths, layer_outputs, strict=True)
        return results

    def _needs_graph_optimizer(self, results: Sequence[Any]) -> bool:
        """Return whether an eager Log(Softmax(x)) may have underflowed, unlike in `predict`."""
        if self.keras_model is None:
            return False
        is_finite = all(np.isfinite(y).all() for y in results if y.dtype.is_floating)
        operations = () if is_finite else self.function.graph.get_operations()
        return any(capture.get_log_softmax_input(op) is not None for op in operations)

    def collect_notes(self) -> list[str]:
        """Return `notes`, and the notes that depend on earlier runs."""
        return self.notes + format_substitutions(self.substitutions)

    def capture_activations(
        self, feeds: Mapping[str, np.ndarray]
    ) -> tuple[Arrays, list[LayerActivation]]:
        traced = getattr(self.layers, "outputs", {}).get(self.function.graph)
        calls: capture.Calls = []
        outputs = self._run(feeds, calls) if traced else self.run(feeds)
        if traced and not self.compiled:  # A compiled function exposes no intermediate values.
            return outputs, capture.collect_activations(capture.match_layer_outputs(traced, calls))
        values = capture.capture_op_outputs(self.function, [feeds[s.name] for s in self.inputs])
        return outputs, capture.collect_activations(values)

    def fix_draws(self, keys: Collection[int]) -> TracedSource:
        from cnnx.sources.fixed_draws import fix_source_draws  # It imports this module.

        return fix_source_draws(self, keys)

    def repeat_run(self, feeds: Mapping[str, np.ndarray], count: int) -> list[Arrays]:
        advancing = replace(self)
        advancing.assigned_variables = []
        with self._preserve_variables():
            return [advancing.run(feeds) for _ in range(count)]

    def compute_tensor(self, name: str, feeds: Arrays) -> np.ndarray | None:
        return evaluate_tensor(self.function, name, feeds)

    @cached_property
    def captures(self) -> list[Any]:
        """The variable or tensor bound to each input of `function` that follows `inputs`."""
        variables = {id(variable.handle): variable for variable in self.function.variables}
        return [variables.get(id(tensor), tensor) for tensor in self.function.captured_inputs]

    @cached_property
    def assigned_variables(self) -> list[tf.Variable]:
        indices = sorted(find_assigned_inputs(self.function.graph))
        changed = [self.captures[index - len(self.inputs)] for index in indices]
        return [item for item in changed if isinstance(item, tf.Variable)]

    @contextmanager
    def _preserve_variables(self) -> Iterator[None]:
        saved = [variable.numpy() for variable in self.assigned_variables]
        try:
            yield
        finally:
            for variable, value in zip(self.assigned_variables, saved, strict=True):
                variable.assign(value)


def trace_source(
    call: ModelFunction,
    declared: Sequence[tf.TensorSpec],
    overrides: SignatureOptions,
    *,
    description: str,
    shared_batch: bool = False,
    original: ModelFunction | None = None,
) -> TracedSource:
    """Trace `call`, which maps the flat inputs `declared` to named outputs.

    `original` is the unmodified model, if `call` is an import or an instrumented copy of it.
    """
    adapter = SignatureAdapter(declared, overrides)
    signature = adapter.signature
    keys: list[str] = []

    def call_flat(*tensors: tf.Tensor) -> list[Any]:
        results = adapter.call(call, tensors)
        keys[:] = results
        return list(results.values())

    def call_original(*tensors: tf.Tensor) -> list[Any]:
        results = adapter.call(original or call, tensors)
        return [results[key] for key in keys]  # JAX sorts the keys of a dictionary.

    unnamed = [tf.TensorSpec(spec.shape, spec.dtype) for spec in signature]
    with wrap_tracing_errors(signature), tf.device("/CPU:0"):
        function = tf.function(call_flat, autograph=False).get_concrete_function(*unnamed)
    if not keys:
        raise CnnxError("The model returns no tensors, so there is nothing to export.")
    unbatched = list(map(_is_unbatched, function.inputs[: len(signature)]))
    inputs = make_input_specs(signature, shared_batch, adapter.axis_names, unbatched)
    names = deduplicate_names(keys, reserved=[spec.name for spec in inputs])
    outputs = tuple(map(make_output_spec, names, function.outputs, strict=True))
    is_graph = original is None or isinstance(original, tf.types.experimental.PolymorphicFunction)
    return TracedSource(
        inputs, outputs, function, call_original, description, is_original_graph=is_graph
    )


def _to_array(result: Any, spec: TensorSpec) -> np.ndarray:
    return (
        to_string_array(result) if spec.dtype.hasobject else np.asarray(result).astype(spec.dtype)
    )


def _get_graph_scope() -> AbstractContextManager[Any]:
    """Return a scope in which Keras 3's image layers skip their eager-only rounding."""
    utilities = sys.modules.get("keras.src.utils.backend_utils")
    return nullcontext() if utilities is None else utilities.TFGraphScope()


def _is_unbatched(tensor: tf.Tensor) -> bool:
    """Return whether `tensor` is one unbatched image to which the model adds a batch axis."""
    pending = [tensor] if tensor.shape.rank == 3 else []
    visited: set[tf.Operation] = set()
    while pending:
        for consumer in set(pending.pop().consumers()) - visited:
            visited.add(consumer)
            if consumer.type == "ExpandDims" and tf.get_static_value(consumer.inputs[1]) == 0:
                return True
            pending += consumer.outputs if consumer.type in _RANK_PRESERVING_OPS else []
    return False


@contextmanager
def wrap_tracing_errors(signature: Sequence[tf.TensorSpec]) -> Iterator[None]:
    """Convert any exception from the user's model code into a `CnnxError`."""
    try:
        yield
    except CnnxError:
        raise
    except Exception as error:
        inputs = ", ".join(f"{s.name} {s.dtype.name} {s.shape}" for s in signature)
        raise CnnxError(
            f"TensorFlow cannot trace the model: {summarize_error(error)}\n"
            f"The model must run inside a tf.function on {inputs or 'its inputs'}."
        ) from error
