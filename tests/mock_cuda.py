"""A mock installation of onnxruntime-gpu, whose sessions compute on the CPU."""

import os
import sys
import threading
from types import SimpleNamespace

import onnxruntime as ort

from cnnx.runtime import providers
from cnnx.runtime.providers import CPU, CUDA, TENSORRT


class MockDeviceValue:
    def __init__(self, array, device, device_id):
        assert (device, device_id) == ("cuda", 0)
        self.array = array.copy()

    def update_inplace(self, array):
        assert (array.shape, array.dtype) == (self.array.shape, self.array.dtype)
        self.array[...] = array

    def numpy(self):
        return self.array.copy()


class MockIoBinding:
    def __init__(self, events):
        self.inputs, self.outputs, self._events = {}, {}, events
        self.bind_ortvalue_input = self.inputs.__setitem__
        self.bind_ortvalue_output = self.outputs.__setitem__

    def __getattr__(self, name):
        return lambda *arguments: self._events.append((name, *arguments))


def install_mock_cuda(monkeypatch):
    """Yield the mutable state of the installation."""
    state = SimpleNamespace(
        wheels={"onnxruntime-gpu"},
        built=[TENSORRT, CUDA, CPU],
        driver=0,
        has_cudnn=True,
        started=[TENSORRT, CUDA, CPU],
        error=None,
        run_error=None,
        capture_error=None,
        has_stale_replays=False,  # A replay repeats the outputs of the capture.
        on_run=lambda options, outputs: outputs,
        cpu_ops=[],
        gpu_ops=["Conv"],
        tensorrt_ops=["Conv"],
        events=[],
        batch_sizes=[],
    )

    def load_library(name, *arguments, **keywords):
        if "providers_cuda" in name or "providers_tensorrt" in name:
            missing = "libcublas.so.13" if "providers_cuda" in name else "libnvinfer.so.10"
            raise OSError(f"{missing}: cannot open shared object file")
        if state.driver is None or ("cudnn" in name and not state.has_cudnn):
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: state.driver)

    def create_partition(provider, ops):
        nodes = [SimpleNamespace(name=f"head/{op}", op_type=op) for op in ops]
        return SimpleNamespace(ep_name=provider, get_nodes=lambda: nodes)

    class MockCudaSession(ort.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            self.requested, self.capture = dict(providers), None
            self.cuda_options = self.requested.get(CUDA)
            if self.cuda_options:
                state.events.append("start")
                state.requested, state.options = providers, keywords
                if state.error:
                    raise RuntimeError(state.error)
            super().__init__(model, options, providers=[CPU])

        def get_providers(self):
            return state.started

        def get_provider_graph_assignment_info(self):
            super().get_provider_graph_assignment_info()  # It raises unless recording is enabled.
            ops = {TENSORRT: state.tensorrt_ops, CUDA: state.gpu_ops, CPU: state.cpu_ops}
            return [create_partition(name, ops[name]) for name in self.requested]

        def run(self, names, feeds):
            if not self.cuda_options:
                return super().run(names, feeds)
            assert "enable_cuda_graph" not in self.cuda_options, "A graph requires a binding."
            if state.run_error:
                raise RuntimeError(state.run_error)
            state.events.append("launch")
            state.batch_sizes += [size for x in feeds.values() for size in x.shape[:1]]
            return state.on_run(self.cuda_options, super().run(names, feeds))

        def io_binding(self):
            return MockIoBinding(state.events)

        def run_with_iobinding(self, binding):
            is_replay = self.capture is not None
            if "enable_cuda_graph" not in self.cuda_options:
                state.events.append("run")
            elif state.capture_error:
                raise RuntimeError(state.capture_error)
            else:
                capture = threading.get_ident(), dict(binding.inputs), dict(binding.outputs)
                assert not is_replay or capture == self.capture, "A graph has fixed addresses."
                self.capture = capture
                state.events.append("replay" if is_replay else "capture")
            if not (is_replay and state.has_stale_replays):
                feeds = {name: value.array for name, value in binding.inputs.items()}
                results = state.on_run(self.cuda_options, super().run(list(binding.outputs), feeds))
                for value, result in zip(binding.outputs.values(), results, strict=False):
                    value.update_inplace(result)

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(providers, "_list_installed_wheels", lambda: state.wheels)
    monkeypatch.setattr(providers, "ctypes", SimpleNamespace(CDLL=load_library, RTLD_GLOBAL=0))
    monkeypatch.setattr(ort, "get_available_providers", lambda: state.built)
    monkeypatch.setattr(ort, "preload_dlls", lambda: state.events.append("preload"))
    monkeypatch.setattr(ort, "InferenceSession", MockCudaSession)
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", MockDeviceValue)
    providers._preload_libraries.cache_clear()
    yield state
    providers._preload_libraries.cache_clear()
