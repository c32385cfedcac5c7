"""Replaying a training step as a CUDA graph. With a small model, launches are most of a step."""

import threading
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor


class _Recorder:
    """Each graph takes over the memory of the one before it."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._latest: torch.cuda.CUDAGraph | None = None

    def record(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._latest.pool() if self._latest else None, "thread_local")
            result = step()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph
        return graph, result


_recorder = cache(lambda device, thread: _Recorder())


class Replayed:
    """The first batch runs as usual. Those of its shape that follow are replays."""

    def __init__(self, step: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._step = step
        self._batch: tuple[Tensor, Tensor] | None = None
        self._recording: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        if self._batch is None or inputs.shape != self._batch[0].shape:
            self._batch = self._batch or (inputs.clone(), targets.clone())
            return self._step(inputs, targets)
        self._batch[0].copy_(inputs)
        self._batch[1].copy_(targets)
        with torch.cuda.device(inputs.device):
            if self._recording is None:
                recorder = _recorder(inputs.device, threading.get_ident())
                self._recording = recorder.record(partial(self._step, *self._batch))
            self._recording[0].replay()
        return self._recording[1]
