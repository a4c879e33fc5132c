"""Run a source model through the interface of a session."""

from cnnx.source_protocol import Source, StatefulSource
from cnnx.state import serialize_state
from cnnx.tensor_spec import Arrays


class SourceRunner:
    """A `ModelRunner`, which is not thread-safe."""

    def __init__(self, source: Source):
        self.inputs, self.outputs, self._source = source.inputs, source.outputs, source
        state = source.state if isinstance(source, StatefulSource) else ()
        self.metadata = serialize_state(state)
        self.notes: list[str] = []

    def check_shapes(self, feeds: Arrays) -> None:
        """Accept all shapes: the source rejects invalid ones when it runs."""

    def run(self, feeds: Arrays) -> Arrays:
        return self._source.run(feeds)
