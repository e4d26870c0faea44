# shellcheck shell=bash
# Sourced by ./dev and its scripts. `set_up` installs what is missing and puts it on PATH; `build`
# then builds. Both print to standard error only, and nothing when there is nothing to do.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${MUOND_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/muond}

say() { echo "dev: $*" >&2; }
die() { say "$@" && exit 1; }

conda_tool() { command -v micromamba || command -v mamba || command -v conda; }

# once STAMP INPUT... -- COMMAND...: runs COMMAND unless it has run with these INPUT files.
once() {
  local stamp=$1 inputs=() wanted
  shift
  while [[ $1 != -- ]]; do inputs+=("$1") && shift; done
  shift
  wanted=$(cat "${inputs[@]}" | cksum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  "$@" >&2 || die "could not install what ${inputs[*]} lists"
  echo "$wanted" >"$stamp"
}

# create_conda_environment FOLDER FILE
create_conda_environment() {
  say "installing ${2##*/} from conda-forge into $1"
  rm -rf "$1"
  "$(conda_tool)" env create --yes --quiet --prefix "$1" --file "$2"
}

set_up_conda() {
  local prefix=$cache/env
  once "$prefix/.complete" "$root/environment.yml" -- \
    create_conda_environment "$prefix" "$root/environment.yml"
  export PATH=$prefix/bin:$PATH
  cmake_options=(-DCMAKE_C_COMPILER="$prefix/bin/gcc" -DCMAKE_CXX_COMPILER="$prefix/bin/g++"
    -DCMAKE_PREFIX_PATH="$prefix")
}

# install_debian_packages LIST [APT OPTION]...
install_debian_packages() {
  local missing=() package sudo=()
  while read -r package; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done <"$1"
  [[ ${#missing[@]} -gt 0 ]] || return 0
  if [[ $EUID -ne 0 ]]; then
    sudo -n true 2>/dev/null || die "run: sudo apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  say "installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${@:2}" "${missing[@]}" >&2
}

create_virtual_environment() {
  say "installing PyTorch and the tests' packages into $1"
  /usr/bin/python3 -m venv --clear "$1" &&
    "$1/bin/pip" install --quiet --requirement "$root/scripts/requirements.txt"
}

set_up_system() {
  local prefix=$cache/venv
  command -v dpkg-query >/dev/null ||
    die "install micromamba, or the equivalents of the Debian packages in scripts/debian-packages.txt"
  install_debian_packages "$root/scripts/debian-packages.txt"
  once "$prefix/.complete" "$root/scripts/requirements.txt" -- create_virtual_environment "$prefix"
  # Debian's tools and libraries come before those of any conda environment that is active.
  export PATH=$prefix/bin:/usr/bin:$PATH:/usr/local/cuda/bin
  local packages folder ignored=
  # CMake would take from such an environment each package for which Debian has no config file.
  while read -r -d : folder; do
    if [[ -d ${folder%/*}/conda-meta ]]; then ignored+="${folder%/*};"; fi
  done <<<"$PATH:"
  packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  cmake_options=(-DLibTorch_ROOT="$packages/torch" -DNCCL_ROOT="$packages/nvidia/nccl"
    -Dpybind11_ROOT="$packages/pybind11" -DCMAKE_DISABLE_FIND_PACKAGE_httplib=ON
    -DCMAKE_IGNORE_PREFIX_PATH="$ignored" --no-warn-unused-cli)
}

# set_up [system | cuda]: without a route, it takes the one that `./dev build` chose or the host allows.
set_up() {
  local route=${1:-}
  if [[ -z $route && -f $root/build/use-cuda ]]; then route=cuda; fi
  mkdir -p "$cache" "$root/build"
  exec {lock}>"$cache/lock" && flock "$lock"
  if [[ $route == cuda ]]; then
    set_up_system
    command -v nvcc >/dev/null || die "--cuda needs nvcc: install the CUDA toolkit"
    build_folder=$root/build/cuda
    cmake_options+=(-DMUOND_CUDA=ON)
  elif [[ -z $route ]] && conda_tool >/dev/null; then
    set_up_conda
    build_folder=$root/build/conda
  else
    set_up_system
    build_folder=$root/build/system
  fi
  once "$(dirname "$(command -v python)")/../.complete-pip" "$root/scripts/test-requirements.txt" -- \
    python -m pip install --quiet --root-user-action ignore --requirement "$root/scripts/test-requirements.txt"
  once "$root/python/muond/v1/.complete" "$root"/{proto/muond/v1/*.proto,python/package/write_messages.py} -- \
    python "$root/python/package/write_messages.py" "$root/python"
  exec {lock}>&-
  export PATH=$build_folder/bin:$PATH:$cache/store/bin
  export PYTHONPATH=$build_folder/python:$root/python:$root/tests${PYTHONPATH:+:$PYTHONPATH}
  export MUOND_LIBRARIES=$build_folder/lib
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# After `set_up`: JAX, TensorFlow, timm, torchtitan and SeaweedFS, which only the tests need.
set_up_frameworks() {
  local list=$root/scripts/framework-requirements.txt
  exec {lock}>"$cache/lock" && flock "$lock"
  once "$(dirname "$(command -v python)")/../.complete-frameworks" "$list" -- \
    python -m pip install --quiet --root-user-action ignore --requirement "$list"
  list=$root/scripts/census-requirements.txt
  once "$(dirname "$(command -v python)")/../.complete-census" "$list" -- \
    python -m pip install --quiet --root-user-action ignore --no-deps --requirement "$list"
  if conda_tool >/dev/null; then
    list=$root/scripts/store-environment.yml
    once "$cache/store/.complete" "$list" -- create_conda_environment "$cache/store" "$list"
  fi
  exec {lock}>&-
}

# Instead of `set_up`. DeePMD-kit's wheel loads only with the system route's PyTorch. It gets a
# folder of its own, as it brings MPICH, whose mpirun would hide Open MPI's.
set_up_deepmd() {
  local prefix=$cache/deepmd list=$root/scripts/deepmd-requirements.txt
  set_up system && set_up_frameworks
  once "$prefix/.complete" "$list" -- \
    python -m pip install --quiet --no-warn-script-location --prefix "$prefix" --requirement "$list"
  PYTHONPATH+=$(printf ':%s' "$prefix"/lib/python*/site-packages)
}

# After `set_up`: the commands that follow find four simulated GPUs. They get a daemon of their own,
# so that no other job comes to train on the simulator.
use_simulated_gpu() {
  has_simulated_gpu || die "the GPU simulator needs a PyTorch without CUDA: install micromamba, and run ./dev build"
  export MUOND_SIMULATED_GPU=$build_folder/lib/libsimulated_gpu.so
  export PYTHONPATH=$root/tests/simulated_gpu/python:$PYTHONPATH
  export MUOND_HOME=${MUOND_HOME:-$cache/simulated-gpu}
}

has_simulated_gpu() { [[ $build_folder == */conda ]]; }

# configure FOLDER [CMAKE OPTION]...
configure() {
  local folder=$1
  shift
  [[ -f $folder/build.ninja ]] && return
  cmake -S "$root" -B "$folder" -G Ninja -Wno-dev --log-level=WARNING \
    "${cmake_options[@]}" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DPython_EXECUTABLE="$(command -v python)" "$@" >&2
}

# build TARGET
build() {
  exec {lock}>"$root/build/lock" && flock "$lock"
  configure "$build_folder" || die "CMake could not configure $build_folder"
  ninja -C "$build_folder" -j "$(nproc)" "$1" |
    sed -u -E '/^ninja: (Entering directory|no work to do)|Re-checking globbed/d' >&2 ||
    die "the build failed"
  exec {lock}>&-
}
