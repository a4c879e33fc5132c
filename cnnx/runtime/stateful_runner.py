"""Run a model with state as if it had none, by carrying the state from each call to the next."""

from cnnx.runtime.runner import ModelRunner
from cnnx.state import create_initial_state, get_next_state, parse_state
from cnnx.tensor_spec import Arrays


class StatefulRunner:
    """A `ModelRunner` for one stream. Its `inputs` and `outputs` exclude the state."""

    def __init__(self, runner: ModelRunner):
        self._runner, self.metadata = runner, runner.metadata
        self.state = parse_state(runner.metadata)
        self.reset_state()
        state_outputs = {variable.output for variable in self.state}
        self.inputs = tuple(spec for spec in runner.inputs if spec.name not in self.state_feeds)
        self.outputs = tuple(spec for spec in runner.outputs if spec.name not in state_outputs)

    @property
    def notes(self) -> list[str]:
        return self._runner.notes

    def reset_state(self) -> None:
        self.state_feeds = create_initial_state(self.state, self._runner.inputs)

    def check_shapes(self, feeds: Arrays) -> None:
        self._runner.check_shapes(feeds | self.state_feeds)

    def run(self, feeds: Arrays) -> Arrays:
        outputs = self._runner.run(feeds | self.state_feeds)
        self.state_feeds = get_next_state(self.state, outputs)
        return {spec.name: outputs[spec.name] for spec in self.outputs}
