#!/usr/bin/env bash
# Runs in an unpacked kit, with the `python3` on PATH. It downloads nothing.
# The functions are called in a child shell, which a time limit can stop.
# shellcheck disable=SC2329
set -euo pipefail

usage() {
  cat >&2 <<'USAGE'
sh muond-kit.run [--device cuda|cpu] [--source FOLDER] [PART...]

  doctor      muonctl doctor, and the README's quick start, from the wheel
  jobs        whole jobs on one rank
  ranks       whole jobs on several ranks, which share the first GPU if there are fewer than three
  tasks       Python tasks on one and two ranks, and a task's step and start against PyTorch's
  torch       muond.torch against a job's optimizer: its bits, and on a GPU its time; builds first
  build       rebuild core/ and models/ from the source, and put them under the wheel's worker
  core        the optimizer, the kernels and the communicators against PyTorch; builds first
  benchmarks  whole steps with a profile, and the optimizer's step, against PyTorch's; builds first

Without a part, all run. Each is stopped after 450 s, and benchmarks after 1,500 s. The source is
muond-kit/source, unless --source names a checkout. $PYTEST_ADDOPTS reaches the tests, and $MODELS
chooses the benchmarks' whole steps, of GPT-2, Llama and mixture.
USAGE
  exit 2
}

kit=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
source=$kit/source
device=cuda
while [[ ${1:-} == -* ]]; do
  case $1 in
    --device) device=$2 ;;
    --source) source=$(realpath "$2") ;;
    *) usage ;;
  esac
  shift 2
done
parts=("$@")
[[ $# -gt 0 ]] || parts=(doctor jobs ranks tasks build core torch benchmarks)

python=$(command -v "${PYTHON:-python3}")
libraries=$kit/system/usr/lib/x86_64-linux-gnu

install() {
  "$python" -m pip install --quiet --root-user-action ignore --no-index --no-deps --target "$kit/site" "$kit"/*.whl
  # Debian's Open MPI, moved. Its parts for networks that this host lacks fail to load, in silence.
  cat >"$kit/site/bin/mpirun" <<MPIRUN
#!/bin/sh
export OPAL_DESTDIR='$kit/system' PMIX_DESTDIR='$kit/system'
export LD_LIBRARY_PATH='$libraries'\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}
export OMPI_MCA_mca_base_component_show_load_errors=0 PMIX_MCA_mca_base_component_show_load_errors=0
export OMPI_MCA_plm_rsh_agent=false
exec '$kit/system/usr/bin/orterun' "\$@"
MPIRUN
  chmod +x "$kit/site/bin/mpirun"
}

build() {
  local packages architecture
  packages=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").origin.rsplit("/", 2)[0])')
  if [[ $(cat "$kit/build/source" 2>/dev/null) != "$source" ]]; then
    architecture=$("$python" -c 'import torch; c = torch.cuda; print("%d%d" % c.get_device_capability() if c.is_available() else 90)')
    rm -rf "$kit/build"
    cmake -S "$source" -B "$kit/build" --log-level=WARNING -DMUOND_CUDA=ON -DMUOND_SERVICE=OFF \
      -DMUOND_MODELS=ON -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON -DCMAKE_CUDA_ARCHITECTURES="$architecture" \
      -DPython_EXECUTABLE="$python" -DLibTorch_ROOT="$packages/torch" \
      -DCMAKE_PREFIX_PATH="$kit/system/usr;$packages/nvidia/nccl;$packages/pybind11"
    echo "$source" >"$kit/build/source"
  fi
  cmake --build "$kit/build" --parallel "$(nproc)" | tail -n 1
  cp --remove-destination "$kit"/build/lib/libmuond_{optimizer.so.0,torch.so,models.so,cuda.so,nccl.so} "$kit/site/muond/lib"
  cp "$kit/site/muond/lib/libmuond_mpi.so" "$kit/build/lib"
}

tests() {
  local status=0
  "$python" -m pytest -v -rPs --tb=short -p no:cacheprovider --basetemp "$kit/runs" "$@" || status=$?
  if ((status != 0)); then
    find "$kit/runs" -name worker.log -printf '%T@ %p\n' | sort -n | tail -n 2 | cut -d ' ' -f 2- |
      xargs --no-run-if-empty tail --verbose --lines 25
  fi
  return "$status"
}

run_part() {
  cd "$source"
  case $1 in
    doctor) tests -m kit -s tests/kit/test_first_run.py ;;
    jobs) tests -m kit tests/kit/test_one_rank.py ;;
    ranks) tests -m kit --maxfail 2 tests/kit/test_ranks.py ;;
    tasks)
      tests -m kit tests/kit/test_tasks.py
      "$python" tests/benchmarks/python_task.py --rounds 1 step start
      ;;
    torch)
      build
      tests -m kit tests/kit/test_torch_optimizer.py
      [[ $device == cpu ]] || "$python" tests/benchmarks/torch_optimizer.py --gpu
      ;;
    build) build ;;
    core)
      build
      tests -qq tests/core -k "$([[ $device == cuda ]] && echo 'cuda or nccl' || echo 'not cuda')"
      ;;
    benchmarks)
      build
      [[ $device == cpu ]] || "$python" tests/benchmarks/gpu_optimizer.py
      read -ra models <<<"${MODELS:-}"
      "$python" tests/benchmarks/whole_job.py "${models[@]}"
      ;;
    *) usage ;;
  esac
}

[[ -x $kit/site/bin/mpirun ]] || install
export PATH=$kit/site/bin:$PATH:/usr/local/cuda/bin
export PYTHONPATH=$kit/site:$kit/build/python:$source/tests
export MUOND_TEST_DEVICE=$device MUOND_TEST_TEXT=$kit/text.txt
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
export kit source device python
export -f usage build tests run_part

status=0
for part in "${parts[@]}"; do
  start=$SECONDS
  verdict=passed
  limit=$([[ $part == benchmarks ]] && echo 1500 || echo 450)
  # An interrupt lets pytest report, and end the runs that would go on holding the GPU.
  # shellcheck disable=SC2016
  timeout --signal INT --kill-after 20 "$limit" bash -euo pipefail -c 'run_part "$0"' "$part" || { verdict=FAILED && status=1; }
  echo "kit: $part $verdict in $((SECONDS - start)) s"
done
exit "$status"
