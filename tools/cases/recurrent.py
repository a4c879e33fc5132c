"""Recurrent layers of Keras 2 and 3. `FUSED_CASES` must export without a Loop node."""

import numpy as np
import tf_keras

from tools.cases.builders import SEQUENCE_SHAPE, ExportCaseTable, chain_layers, draw_normal

FUSED_CASES, LOOP_CASES = ExportCaseTable(), ExportCaseTable()
ALL_OUTPUTS = {"return_sequences": True, "return_state": True}


def draw_masked_sequences():
    """Return sequences with zero steps, for Masking, in the middle, at both ends and throughout."""
    mask = [[1, 1, 0, 1, 0, 0, 1, 1, 1], [0, 0, 1, 1, 0, 1, 0, 0, 0], [0] * 9]
    return draw_normal(*SEQUENCE_SHAPE) * np.float32(mask)[..., None]


def bind_initial_state(L, layer, state_count):
    return lambda x: layer(x, initial_state=[L.Dense(3)(x[:, 0]) for _ in range(state_count)])


def apply_masking(L, apply):
    return chain_layers(L.Masking(), apply)


FUSED_CASES.add_layers_per_version(
    draw_masked_sequences,
    (None, 4),
    rnn_backwards=lambda L: L.SimpleRNN(3, "relu", go_backwards=True, **ALL_OUTPUTS),
    gru_reset_before=lambda L: L.GRU(3, reset_after=False, **ALL_OUTPUTS),
    gru_no_bias=lambda L: L.GRU(3, "softsign", "hard_sigmoid", use_bias=False),
    gru_linear=lambda L: bind_initial_state(L, L.GRU(3, None), 1),
    lstm_state=lambda L: bind_initial_state(L, L.LSTM(3, "elu", dropout=0.5, **ALL_OUTPUTS), 2),
    lstm_cell=lambda L: L.RNN(L.LSTMCell(3, "softplus"), go_backwards=True),
    rnn_masked=lambda L: apply_masking(L, L.SimpleRNN(3, "leaky_relu")),
    gru_masked_backwards=lambda L: apply_masking(L, L.GRU(3, go_backwards=True, **ALL_OUTPUTS)),
    lstm_masked_state=lambda L: apply_masking(
        L, bind_initial_state(L, L.LSTM(3, **ALL_OUTPUTS), 2)
    ),
    lstm_masked_zeroed=lambda L: apply_masking(L, L.RNN(L.LSTMCell(3), zero_output_for_mask=True)),
    both_ways_state=lambda L: bind_initial_state(L, L.Bidirectional(L.LSTM(3, **ALL_OUTPUTS)), 4),
    both_ways_masked=lambda L: apply_masking(L, L.Bidirectional(L.GRU(3, **ALL_OUTPUTS))),
    both_ways_masked_last=lambda L: apply_masking(L, L.Bidirectional(L.LSTM(3))),
    both_ways_unlike=lambda L: L.Bidirectional(
        L.GRU(3), backward_layer=L.LSTM(2, go_backwards=True)
    ),
    both_ways_reversed=lambda L: L.Bidirectional(
        L.GRU(3, go_backwards=True), backward_layer=L.GRU(3)
    ),
    stacked=lambda L: L.RNN([L.LSTMCell(3), L.GRUCell(2), L.SimpleRNNCell(4)], **ALL_OUTPUTS),
    stacked_masked=lambda L: apply_masking(
        L, L.RNN([L.GRUCell(3), L.GRUCell(2)], go_backwards=True, **ALL_OUTPUTS)
    ),
    stacked_state=lambda L: bind_initial_state(
        L, L.RNN(L.StackedRNNCells([L.GRUCell(3), L.GRUCell(3)])), 2
    ),
    **{
        f"both_ways_{mode}": lambda L, mode=mode: L.Bidirectional(
            L.SimpleRNN(3, "linear", return_sequences=mode != "sum"), mode
        )
        for mode in ("sum", "mul", "ave", None)
    },
)
FUSED_CASES.add_layers(
    lambda: draw_normal(*SEQUENCE_SHAPE),
    library=tf_keras,
    time_major=lambda: tf_keras.layers.LSTM(3, time_major=True, go_backwards=True, **ALL_OUTPUTS),
)
LOOP_CASES.add_layers_per_version(
    draw_masked_sequences,
    (None, 4),
    gru_swish=lambda L: L.GRU(3, "swish", **ALL_OUTPUTS),
    lstm_gelu_masked=lambda L: apply_masking(
        L, L.LSTM(3, "gelu", go_backwards=True, return_sequences=True)
    ),
    both_ways_selu=lambda L: L.Bidirectional(L.SimpleRNN(3, "selu")),
)
