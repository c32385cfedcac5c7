"""The floor for Python gRPC: raw 1 MiB chunks summed with numpy, with no checks and no disk."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from workload import SHAPES, Work

work = Work.from_environment()
CHUNK = 2**18


def encode(flat):
    return (flat[start : start + CHUNK].tobytes() for start in range(0, len(flat), CHUNK))


def server():
    model = np.concatenate([array.ravel() for array in work.initial()])
    total, encoded = np.zeros_like(model), list(encode(model))
    lock, done = threading.Lock(), threading.Semaphore(0)

    def close_round():
        encoded[:] = encode(total / work.clients)
        total[:] = 0
        done.release()

    barrier = threading.Barrier(work.clients, close_round)

    def push(chunks, _context):
        for number, chunk in enumerate(chunks):
            with lock:
                total[number * CHUNK : (number + 1) * CHUNK] += np.frombuffer(chunk, np.float32)
        barrier.wait()
        return b""

    handlers = {
        "Pull": grpc.unary_stream_rpc_method_handler(lambda *_: iter(encoded)),
        "Push": grpc.stream_unary_rpc_method_handler(push),
    }
    service = grpc.method_handlers_generic_handler("Bare", handlers)
    listener = grpc.server(ThreadPoolExecutor(work.clients + 1), [service])
    listener.add_insecure_port(work.address)
    listener.start()
    (Path(work.folder) / "ready").touch()
    for _ in range(work.rounds):
        done.acquire()
    listener.stop(5).wait()


def client(number):
    shapes = SHAPES[work.model]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    flat = np.empty(ends[-1], np.float32)
    arrays = [
        part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)
    ]
    channel = grpc.insecure_channel(work.address)
    for round_number in range(1, work.rounds + 1):
        for index, chunk in enumerate(channel.unary_stream("/Bare/Pull")(b"")):
            flat[index * CHUNK : (index + 1) * CHUNK] = np.frombuffer(chunk, np.float32)
        work.train(number, round_number, arrays)
        channel.stream_unary("/Bare/Push")(encode(flat))


server() if sys.argv[1] == "server" else client(int(sys.argv[1]))
