"""The GPU's part of `speed.py`."""

import statistics
import time

import numpy as np
import torch

from hybridcheck_engine.ragged import Work
from hybridcheck_engine.stack import Options
from hybridcheck_engine.worker import Worker
from hybridcheck_kernels import load_ops
from hybridcheck_reference.config import LinearFullConfig
from hybridcheck_reference.events import Request

# Qwen3.5-27B, as (layers, rows copied, words in a row).
SHAPES = {"checkpoint": (48, 1, 48 * 128 * 128), "page": (16, 8192, 2 * 4 * 256 // 2)}


def seconds(work, *arguments):
    times = []
    for _ in range(30):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work(*arguments)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def copies():
    for name, (layers, count, words) in SHAPES.items():
        live = torch.zeros(layers, 2 * count, words, dtype=torch.int32, device="cuda")
        record = torch.zeros(count, layers, words, dtype=torch.int32, device="cuda")
        rows = torch.randperm(2 * count, device="cuda")[:count]
        plain = seconds(record.copy_, record.clone())
        kernel, twin = (seconds(load_ops(backend).pack_page, live, rows, record) for backend in ("triton", "torch"))
        print(f"GPU {name} copy: {plain / kernel:.0%} of a plain copy's speed, {twin / kernel:.1f} times the twin's")


def decode():
    def step_seconds(backend):
        worker = Worker(Options(LinearFullConfig(), "real", "cuda", backend, uses_graphs=backend == "triton"))
        for index in range(16):
            worker.submit(Request(str(index), np.arange(index, index + 100), 100))
        worker.step()
        works = [
            Work(sequence, sequence.tokens[sequence.position - 1 :][:1], 1) for sequence in worker.sequences.values()
        ]
        return seconds(worker.stack.forward, works, True)

    graphs, twins = step_seconds("triton"), step_seconds("torch")
    print(f"GPU decode of 16 requests: {1e3 * graphs:.2f} ms with graphs, {twins / graphs:.1f} times the twins")
