"""Fakes of what lies below an engine: CUDA, Triton, threads, the clock and the network. None knows an engine."""
