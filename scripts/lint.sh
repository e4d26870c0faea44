#!/usr/bin/env bash
# ./dev lint [--fix]: with --fix, the formatters rewrite the files first.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

install_linters() {
  python -m venv --clear "$cache/linters" &&
    "$cache/linters/bin/pip" install --quiet --requirement scripts/lint-requirements.txt
}

files() { git ls-files --cached --others --exclude-standard -- "$@"; }

set_up
once "$cache/linters/.complete" scripts/lint-requirements.txt -- install_linters
python=$(command -v python)
PATH=$cache/linters/bin:$PATH

if [[ ${1:-} == --fix ]]; then
  files '*.cpp' '*.h' '*.cu' | xargs clang-format -i
  ruff check --quiet --fix --exit-zero && ruff format --quiet
fi
files '*.cpp' '*.h' '*.cu' | xargs clang-format --dry-run --Werror
ruff check --quiet
ruff format --quiet --check
files dev .ci/run python/wheel/muon-worker '*.sh' '*.bash' | xargs shellcheck --external-sources
if conda_tool >/dev/null; then
  once "$cache/biome/.complete" scripts/javascript-linter.yml -- \
    create_conda_environment "$cache/biome" scripts/javascript-linter.yml
  "$cache/biome/bin/biome" lint --error-on-warnings --colors=off server/dashboard
else
  say "there is no micromamba, mamba or conda to install Biome with: the JavaScript gets no check"
fi
lint-imports --no-cache >"$cache/imports.log" || die "$(<"$cache/imports.log")"
mypy --python-executable "$python" --cache-dir "$cache/mypy"

build all
builds=("$build_folder")
# The CUDA-only files are compiled wherever there is a toolkit, with or without a GPU.
if PATH=$PATH:/usr/local/cuda/bin command -v nvcc >/dev/null && [[ $build_folder != */cuda ]]; then
  nccl=$cache/nccl
  [[ -d $nccl ]] || "$python" -m pip install --quiet --no-deps --target "$nccl" 'nvidia-nccl-cu13>=2.28'
  PATH=$PATH:/usr/local/cuda/bin configure build/cuda-check -DMUOND_CUDA=ON -DMUOND_SERVICE=OFF \
    -DMUOND_TESTS=OFF -DCMAKE_CUDA_ARCHITECTURES=90 -DNCCL_ROOT="$nccl/nvidia/nccl"
  ninja -C build/cuda-check core/CMakeFiles/muond_{cuda.dir/kernels/cuda/{cublas_matmul.cpp,cuda_kernels.cpp,launch.cu},nccl.dir/comm/nccl_communicator.cpp}.o \
    models/CMakeFiles/muond_decoder_cuda.dir/decoder/kernels/{cuda_entry.cpp,launch_rows.cu}.o muond_{,decoder_}hopper
  builds+=(build/cuda-check)
else
  say "there is no nvcc, or this is the CUDA build: the CUDA-only files get no check of their own"
fi
"$python" scripts/tidy.py "$cache/tidy" "${builds[@]}"
