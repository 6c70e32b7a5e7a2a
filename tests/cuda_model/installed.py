"""Importing this puts the model in CUDA's place, for the whole process. It is also a pytest plugin."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # before Triton is imported

import threading

import torch
from triton.runtime.jit import JITFunction

import hybridcheck_kernels
from cuda_model import launches, streams
from cuda_model.operations import Operations


def _run_thread(thread, run=threading.Thread.run):
    with Operations():
        run(thread)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("These ran on a CPU, under a model of CUDA. No GPU was used.")


hybridcheck_kernels.load_ops, JITFunction.run, threading.Thread.run = launches.load_ops, launches.launch, _run_thread
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda.get_device_name = lambda *_: "a model of CUDA"
torch.cuda.CUDAGraph, torch.cuda.graph, torch.Stream = streams.Graph, streams.capture, streams.Stream
torch.accelerator.current_stream = lambda *_: streams.thread.stream
Operations().__enter__()
