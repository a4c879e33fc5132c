"""The steps that `model.predict` adds to `model(x)`: a preprocessor and a `predict_step`."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError
from cnnx.sources.load_options import LoadOptions

# These methods run Python code on entire arrays, outside any graph.
_UNTRACEABLE_METHODS = ("predict", "make_predict_function")


@dataclass(frozen=True)
class PredictSteps:
    has_preprocessor: bool = False
    has_predict_step: bool = False

    @classmethod
    def from_model(cls, model: Any, keras: ModuleType, options: LoadOptions) -> PredictSteps:
        if options.overrides.call_only or not isinstance(model, keras.Model):
            return cls()
        # KerasHub's `predict` maps `preprocess_samples` over the data, then calls `Model.predict`.
        is_pipeline = _get_module(model, "predict").endswith(".utils.pipeline_model")
        for name in _UNTRACEABLE_METHODS[is_pipeline:]:
            if _is_overridden(model, name):
                raise CnnxError(
                    f"{type(model).__name__} overrides {name}(), which has no TensorFlow graph. "
                    "Move its computation into predict_step() to export that too.\n"
                    + suggest_call_only(options, f"{name}()")
                )
        has_preprocessor = is_pipeline and (
            getattr(model, "preprocessor", None) is not None
            or not _get_module(model, "preprocess_samples").startswith("keras_")
        )
        return cls(has_preprocessor, _is_overridden(model, "predict_step"))

    def __bool__(self) -> bool:
        return self.has_preprocessor or self.has_predict_step

    def __str__(self) -> str:
        names = ["preprocessor"] * self.has_preprocessor + ["predict_step"] * self.has_predict_step
        return " and ".join(names)

    def preprocess(self, model: Any, keras: ModuleType, inputs: Any) -> Any:
        """Return the argument of `model(x)` for `inputs`, the argument of `model.predict`."""
        # Keras's data adapters convert lists to tuples.
        inputs = tuple(inputs) if isinstance(inputs, list) else inputs
        if not self.has_preprocessor:
            return inputs
        return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]

    def predict(self, model: Any, keras: ModuleType, inputs: Any) -> Any:
        data = keras.utils.pack_x_y_sample_weight(self.preprocess(model, keras, inputs))
        if tf.executing_eagerly():
            return model.predict_step(data)
        autograph = tf.__internal__.autograph
        return autograph.tf_convert(model.predict_step, autograph.control_status_ctx())(data)


def suggest_call_only(options: LoadOptions, omitted: object) -> str:
    return f"To export the model without its {omitted}:\n  {options.format_command(call_only=True)}"


def _is_overridden(model: Any, method_name: str) -> bool:
    return not _get_module(model, method_name).startswith(("keras.src.", "tf_keras.src."))


def _get_module(model: Any, method_name: str) -> str:
    return str(getattr(getattr(model, method_name), "__module__", None))
