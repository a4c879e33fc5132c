"""Test the automatic conversion of TensorFlow 1 training graphs to inference graphs."""

import ast
import shlex

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import cnnx
from tests.helpers import count_file_ops, run_onnxruntime
from tests.sources import model_files
from tests.sources.model_files import (
    IMAGES,
    LOGITS,
    add_training_ops,
    assert_output_close,
    build_network,
    create_image_input,
    v1,
)


@pytest.fixture
def v1_control_flow():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def export_checkpoint(directory, output_path, build_graph):
    """Export a checkpoint of the graph that `build` creates, and return the joined notes."""
    return " ".join(
        cnnx.export(model_files.save_checkpoint(directory, build_graph), output_path).notes
    )


def save_frozen_graph(directory, build_graph):
    content = model_files.build_graph_def(build_graph).SerializeToString()
    return model_files.write_file(directory / "my model.pb", content)


def run_suggested_command(cli, source, output_path):
    """Run the command that the failed CLI export of `source` suggests; return its arguments."""
    failure = cli("export", source, "-o", output_path)
    assert failure.exit_code == 2
    program, *arguments = shlex.split(failure.stderr.splitlines()[-1])
    assert program == "cnnx"
    assert cli(*arguments, "-o", output_path).exit_code == 0
    return arguments


def run_suggested_call(error, output_path):
    """Run the Python call on the last line of `error`, and return its keyword arguments."""
    call = ast.parse(str(error).splitlines()[-1].strip(), mode="eval").body
    assert ast.unparse(call.func) == "cnnx.export"
    keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    cnnx.export(*map(ast.literal_eval, call.args), output_path, **keywords)
    return keywords


def test_notes_report_selected_output_and_fixed_values(saved, out):
    notes = " ".join(cnnx.export(saved("checkpoint"), out).notes)
    assert "Chose the output logits" in notes
    assert "keep_prob = 1.0" in notes


def test_removes_dropout_with_constant_rate(tmp_path, out):
    def apply_legacy_dropout(x):
        return x / 0.5 * tf.floor(0.5 + tf.random.uniform(tf.shape(x)))

    def apply_dropouts(x):
        return apply_legacy_dropout(v1.nn.dropout(x, rate=0.5))

    def build_graph():
        add_training_ops(build_network(create_image_input(), apply_dropouts))

    assert "Removed dropout" in export_checkpoint(tmp_path, out, build_graph)
    assert_output_close(out, LOGITS)


def build_graph_with_training_flag():
    flag = v1.placeholder(tf.bool, (), "mode")

    def add_noise_if_training(x):
        return tf.cond(flag, lambda: x + tf.random.normal(tf.shape(x)), lambda: x)

    add_training_ops(build_network(create_image_input(), add_noise_if_training))


def test_disables_training_flag_of_if_op(tmp_path, out):
    assert "mode = false" in export_checkpoint(tmp_path, out, build_graph_with_training_flag)
    assert_output_close(out, LOGITS)


def test_disables_training_flag_of_switch_and_merge(tmp_path, out, v1_control_flow):
    assert "mode = false" in export_checkpoint(tmp_path, out, build_graph_with_training_flag)
    assert_output_close(out, LOGITS)
    assert "If" not in count_file_ops(out)


@pytest.mark.parametrize("is_trained", [True, False])
@pytest.mark.parametrize("is_v1", [True, False])
def test_removes_batch_norm_updates(is_v1, is_trained, tmp_path, out, request):
    if is_v1:
        request.getfixturevalue("v1_control_flow")

    def build_graph():
        flag = v1.placeholder_with_default(True, (), "is_training")
        norm = tf_keras.layers.BatchNormalization(
            moving_variance_initializer=v1.constant_initializer(3.999)
        )
        logits = build_network(norm(create_image_input(), training=flag))
        with tf.control_dependencies(norm.updates):
            add_training_ops(logits) if is_trained else tf.no_op()

    assert "Chose the output logits." in export_checkpoint(tmp_path, out, build_graph)
    assert_output_close(out, LOGITS, IMAGES * 2)


def test_replaces_iterator_with_input(tmp_path, out):
    def build_graph():
        data = v1.data.Dataset.from_tensor_slices((IMAGES, np.arange(2))).batch(2)
        images, labels = v1.data.make_initializable_iterator(data).get_next()
        add_training_ops(build_network(images), labels)

    assert "Removed the input pipeline" in export_checkpoint(tmp_path, out, build_graph)
    assert_output_close(out, LOGITS)


def test_removes_loss_built_from_primitive_ops(tmp_path, out):
    def build_graph():
        probabilities = tf.nn.softmax(build_network(create_image_input()), name="y")
        labels = v1.placeholder("float32", (None, 5))
        loss = -tf.reduce_sum(labels * tf.math.log(probabilities + 1e-10))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss)

    assert "Chose the output y." in export_checkpoint(tmp_path, out, build_graph)
    assert_output_close(out, tf.nn.softmax(LOGITS))


def test_ambiguous_output_error_lists_candidates_and_suggests_export(tmp_path, out, cli):
    def build_graph():
        logits = build_network(create_image_input())
        add_training_ops(logits)
        tf.nn.softmax(logits, name="probabilities")
        tf.reduce_max(v1.get_default_graph().get_tensor_by_name("features:0"), 3, name="heat")

    source = model_files.save_checkpoint(tmp_path, build_graph)
    with pytest.raises(cnnx.CnnxError, match=r"heat: float32 \(None, 6, 6\)") as caught:
        cnnx.export(source, out)
    api_output = tmp_path / "api.onnx"
    assert run_suggested_call(caught.value, api_output) == {"outputs": ("probabilities", "heat")}
    assert run_suggested_command(cli, source, out)[-2:] == ["--outputs", "probabilities,heat"]
    for path in (api_output, out):
        assert [y.shape for y in run_onnxruntime(path, IMAGES)] == [(2, 5), (2, 6, 6)]


def test_suggests_inputs_after_audio_decoding(tmp_path, out, cli):
    def build_graph():
        wav = tf.audio.decode_wav(v1.placeholder(tf.string, (), "wav"), 1, 640)
        power = tf.raw_ops.AudioSpectrogram(input=wav.audio, window_size=320, stride=64)
        mfcc = tf.raw_ops.Mfcc(spectrogram=power, sample_rate=wav[1], dct_coefficient_count=18)
        build_network(tf.reshape(mfcc, (-1, *model_files.IMAGE_SHAPE)), weights=model_files.WEIGHTS)

    source = save_frozen_graph(tmp_path, build_graph)
    with pytest.raises(cnnx.UnsupportedOpsError, match="DecodeWav") as caught:
        cnnx.export(source, out)
    api_output = tmp_path / "api.onnx"
    assert run_suggested_call(caught.value, api_output) == {"inputs": ("Mfcc",)}
    assert run_suggested_command(cli, source, out)[-2:] == ["--inputs", "Mfcc"]
    for path in (api_output, out):
        assert_output_close(path, LOGITS[:1], IMAGES[0].reshape(1, 6, 18))


def test_exports_v1_loop_over_image_pyramid(tmp_path, out, v1_control_flow):
    def build_graph():
        image = v1.placeholder("float32", (None, None, 3), "image")
        batch = tf.expand_dims(image - 0.5, 0)

        def process_level(index, side, row_array):
            level = v1.image.resize_bilinear(batch, [side, side])
            rows = tf.reshape(
                tf.nn.conv2d(level, model_files.WEIGHTS["kernel"], 1, "SAME"), (-1, 4)
            )
            return (
                index + 1,
                side // 2,
                row_array.write(index, tf.boolean_mask(rows, rows[:, 0] > 0)),
            )

        row_array = tf.TensorArray("float32", 0, True, infer_shape=False, element_shape=(None, 4))
        start = 0, tf.shape(image)[0], row_array
        rows = tf.while_loop(lambda _, side, __: side > 1, process_level, start)[2].concat()
        return tf.identity(rows, "rows")

    report = cnnx.export(save_frozen_graph(tmp_path, build_graph), out, data=IMAGES[0])
    assert str(report.inputs[0]) == "image: float32[height, width, 3]"
    assert "[6, 6, 3]" in report.basis
    with tf.Graph().as_default(), v1.Session() as session:
        expected = session.run(build_graph(), {"image:0": IMAGES[1]})
    assert_output_close(out, expected, IMAGES[1])


def test_rejects_variable_update_in_a_branch(tmp_path, out, v1_control_flow):
    def build_graph():
        total = v1.get_variable("total", initializer=0.0, use_resource=False)
        image = create_image_input()
        count = tf.cond(tf.reduce_sum(image) > 0, lambda: v1.assign_add(total, 1) * 1, lambda: 0.0)
        tf.add(image, count, name="y")

    with pytest.raises(cnnx.CnnxError, match=r"\(AssignAdd\) accesses a variable that changes"):
        cnnx.export(model_files.save_checkpoint(tmp_path, build_graph), out, outputs="y")
