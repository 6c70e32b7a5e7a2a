"""A model of CUDA: it runs the CUDA path on a CPU, and raises where CUDA would fail or race. docs/gpu.md has its rules.

make test-cuda-model
PYTHONPATH=tests python -m cuda_model verify --device cuda      # any command, with one job and no --pd-processes
"""
