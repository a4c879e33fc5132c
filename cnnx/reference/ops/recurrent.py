"""Recurrent ops. Each op defines one time step, which `_unroll_steps` runs over the sequence."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cnnx.reference.ops import activation
from cnnx.reference.ops.elementwise import Tanh
from cnnx.reference.ops.linear import MatMul
from cnnx.reference.ops.registry import Array, op

type Activation = Callable[[Array], Array]
type States = tuple[Array, ...]

# Each activation, with its defaults for the `activation_alpha` and `activation_beta` entries.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (activation.Relu, {}),
    "tanh": (Tanh, {}),
    "sigmoid": (activation.Sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (activation.LeakyRelu, {"alpha": 0.01}),
    "thresholdedrelu": (activation.ThresholdedRelu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activation.HardSigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activation.Elu, {"alpha": 1.0}),
    "softsign": (activation.Softsign, {}),
    "softplus": (activation.Softplus, {}),
}


@op(since=7)
def RNN(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Tanh", "Tanh"),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> States:
    functions = _bind_activations(activations, activation_alpha, activation_beta)
    recurrent_bias = _split_biases(b, w)[1]

    def run_step(index: int, projected: Array, h: Array) -> States:
        preactivation = projected + h @ r[index].T + recurrent_bias[index]
        return (functions[index](_clip_input(preactivation, clip)),)

    return _unroll_steps(run_step, x, w, r, b, sequence_lens, [initial_h], direction, layout)


@op(since=7)
def GRU(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> States:
    functions = _bind_activations(activations, activation_alpha, activation_beta)
    recurrent_bias = _split_biases(b, w)[1]
    size = r.shape[-1]
    gates, hidden = slice(2 * size), slice(2 * size, None)

    def run_step(index: int, projected: Array, h: Array) -> States:
        def project_state(state: Array, rows: slice) -> Array:
            return state @ r[index, rows].T + recurrent_bias[index, rows]

        f, g = functions[2 * index : 2 * index + 2]
        gate_values = f(_clip_input(projected[:, gates] + project_state(h, gates), clip))
        update, reset = gate_values[:, :size], gate_values[:, size:]
        if linear_before_reset:
            recurrence = reset * project_state(h, hidden)
        else:
            recurrence = project_state(reset * h, hidden)
        candidate = g(_clip_input(projected[:, hidden] + recurrence, clip))
        return ((1 - update) * candidate + update * h,)

    return _unroll_steps(run_step, x, w, r, b, sequence_lens, [initial_h], direction, layout)


@op(since=7)
def LSTM(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    sequence_lens: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    p: Array | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> States:
    functions = _bind_activations(activations, activation_alpha, activation_beta)
    recurrent_bias = _split_biases(b, w)[1]
    size = r.shape[-1]

    def run_step(index: int, projected: Array, h: Array, c: Array) -> States:
        f, g, output_activation = functions[3 * index : 3 * index + 3]
        sums = (projected + h @ r[index].T + recurrent_bias[index]).reshape(len(h), 4, size)

        def compute_gate(gate_index: int, cell: Array) -> Array:
            peephole = 0 if p is None else p[index].reshape(3, size)[gate_index] * cell
            return f(_clip_input(sums[:, gate_index] + peephole, clip))

        input_gate = compute_gate(0, c)
        forget_gate = 1 - input_gate if input_forget else compute_gate(2, c)
        c = forget_gate * c + input_gate * g(_clip_input(sums[:, 3], clip))
        return compute_gate(1, c) * output_activation(c), c

    initial = [initial_h, initial_c]
    return _unroll_steps(run_step, x, w, r, b, sequence_lens, initial, direction, layout)


def _unroll_steps(
    run_step: Callable[..., States],
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    direction: str,
    layout: int,
) -> States:
    """Return Y and the final states. Past a sample's length, Y is 0 and states are unchanged."""
    if layout:
        x = x.swapaxes(0, 1)
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    orders = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    step_count, batch, _ = x.shape
    y = np.zeros((step_count, len(orders), batch, r.shape[-1]), x.dtype)
    final = np.zeros((len(initial), *y.shape[1:]), x.dtype)
    for index, order in enumerate(orders):
        projected = MatMul(x, w[index].T) + _split_biases(b, w)[0][index]
        states = tuple(final[0, index] if state is None else state[index] for state in initial)
        for time in range(step_count)[::order]:
            updated = run_step(index, projected[time], *states)
            if lengths is None:
                states, y[time, index] = updated, updated[0]
            else:
                is_active = (time < lengths)[:, None]
                states = tuple(map(partial(np.where, is_active), updated, states, strict=True))
                y[time, index] = np.where(is_active, updated[0], 0)
        final[:, index] = states
    if lengths is not None:
        final[:, :, lengths == 0] = 0
    return (y.transpose(2, 0, 1, 3), *final.swapaxes(1, 2)) if layout else (y, *final)


def _split_biases(b: Array | None, w: Array) -> list[Array]:
    """Return the input bias and the recurrent bias, which are zero if `b` is None."""
    return [np.zeros(w.shape[:2], w.dtype)] * 2 if b is None else np.split(b, 2, axis=1)


def _clip_input(x: Array, limit: float | None) -> Array:
    return x if limit is None else x.clip(-limit, limit)


def _bind_activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    iterators = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NotImplementedError(f"the activation {name} is unsupported")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {key: next(iterators[key], default) for key, default in defaults.items()}
        functions.append(partial(function, **parameters))
    return functions
