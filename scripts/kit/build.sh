#!/usr/bin/env bash
# build.sh PYTHON [--replace]: in an unpacked kit, builds core/, models/ and the tests' binding from
# the working folder. With --replace, the wheel's worker then runs on those libraries.
set -euo pipefail
python=$1
kit=$MUOND_KIT
# A second call waits for the first.
exec {lock}>"$kit/build.lock" && flock "$lock"

if [[ $(cat "$kit/build/source" 2>/dev/null) != "$PWD" ]]; then
  packages=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").origin.rsplit("/", 2)[0])')
  architecture=$("$python" -c 'import torch; c = torch.cuda; print("%d%d" % c.get_device_capability() if c.is_available() else 90)')
  rm -rf "$kit/build"
  cmake -S . -B "$kit/build" --log-level=WARNING -DMUOND_CUDA=ON -DMUOND_SERVICE=OFF \
    -DMUOND_MODELS=ON -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON -DCMAKE_CUDA_ARCHITECTURES="$architecture" \
    -DPython_EXECUTABLE="$python" -DLibTorch_ROOT="$packages/torch" \
    -DCMAKE_PREFIX_PATH="$kit/system/usr;$packages/nvidia/nccl;$packages/pybind11"
  echo "$PWD" >"$kit/build/source"
fi
cmake --build "$kit/build" --parallel "$(nproc)" | tail -n 1
worker=$(echo "$kit"/site/muond/workers/*)
cp --remove-destination "$worker/lib/libmuond_mpi.so" "$kit/build/lib"
if [[ ${2:-} == --replace ]]; then
  cp --remove-destination "$kit"/build/lib/libmuond_{optimizer.so.0,models.so,cuda.so,decoder_cuda.so,nccl.so} "$worker/lib"
  cp --remove-destination "$kit"/build/lib/libmuond_{torch,cuda}.so "$kit/site/muond/lib"
fi
