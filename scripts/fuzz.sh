#!/usr/bin/env bash
# ./dev fuzz [SECONDS [TARGET...]]: libFuzzer under the sanitizers, for that long per target. Inputs
# collect in the cache, and a finding is saved in build/fuzz.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

seconds=${1:-180}
targets=("${@:2}")
[[ $# -gt 1 ]] || targets=(job overrides model_config safetensors manifest tokens)

conda_tool >/dev/null || die "fuzzing takes its clang from conda-forge: install micromamba"
set_up
once "$cache/clang/.complete" scripts/fuzz-environment.yml -- \
  create_conda_environment "$cache/clang" scripts/fuzz-environment.yml
build_folder=$root/build/fuzz
configure "$build_folder" -DMUOND_FUZZ=ON -DMUOND_SANITIZE=address,undefined \
  -DCMAKE_C_COMPILER="$cache/clang/bin/clang" -DCMAKE_CXX_COMPILER="$cache/clang/bin/clang++"
build fuzz
python tests/fuzz/seeds.py "$cache/corpus"

work=$(mktemp -d /dev/shm/muond-fuzz.XXXXXX)
trap 'rm -rf "$work"' EXIT
fuzz() {
  local log=$build_folder/$1.log status=0
  mkdir "$work/$1"
  # Leaks are looked for at exit: the list of open inputs grows, which would start a search each run.
  FUZZ_TARGET=$1 env -C "$work/$1" "$build_folder/bin/fuzz" "$cache/corpus/$1" -timeout=10 \
    -detect_leaks=0 -dict="$cache/corpus/words" -max_total_time="$seconds" \
    -artifact_prefix="$build_folder/$1-" >"$log" 2>&1 || status=1
  say "$1: $(tail -n 1 "$log" | cut -c 1-100); see $log"
  return "$status"
}
# The libraries are not instrumented, so protobuf would mark only some of its containers' growth.
export ASAN_OPTIONS=detect_container_overflow=0
export -f fuzz say
export work build_folder cache seconds
# shellcheck disable=SC2016
printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$0"'
