#!/usr/bin/env bash
# Builds the part that needs only LibTorch against the `python` on PATH, then tests and times it.
# It downloads nothing, and needs nvcc, CMake, and Python with torch, pybind11, pytest and
# safetensors.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

python=$(command -v "${PYTHON:-python3}")
packages=$("$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])')
architecture=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())')
export PATH=$PATH:/usr/local/cuda/bin

cmake -S . -B build/gpu --log-level=WARNING -DMUOND_CUDA=ON -DMUOND_SERVICE=OFF \
  -DCMAKE_CUDA_ARCHITECTURES="$architecture" -DPython_EXECUTABLE="$python" \
  -DCMAKE_PREFIX_PATH="$packages/torch;$packages/nvidia/nccl;$packages/pybind11"
cmake --build build/gpu --parallel "$(nproc)" | tail -n 1

export PYTHONPATH=$PWD/build/gpu/python:$PWD/tests
status=0
"$python" -m pytest -q --tb=short tests/core -m gpu || status=$?
"$python" benchmarks/gpu_optimizer.py
exit "$status"
