#!/usr/bin/env bash
# ./dev sanitize [address,undefined | thread]: the daemon and the client are instrumented, and drive
# the ordinary worker.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

sanitizers=${1:-address,undefined}
set_up && build programs && build faults
worker=$build_folder/bin/muon-worker
build_folder=$build_folder-${sanitizers%,*}
configure "$build_folder" -DMUOND_WORKER=OFF -DMUOND_SANITIZE="$sanitizers"
build all
ln -sf "$worker" "$build_folder/bin/"

export PATH=$build_folder/bin:$PATH
# The libraries are not instrumented, so the sanitizers see only part of what happens in them.
# Some tests preload a library that injects faults, which then comes before the sanitizer's own.
export ASAN_OPTIONS=detect_container_overflow=0:verify_asan_link_order=0
export TSAN_OPTIONS="suppressions=$root/scripts/thread-suppressions.txt ignore_noninstrumented_modules=1"
# Each muonctl would sleep for a second as it exits, in which the tests' short runs end.
TSAN_OPTIONS+=" atexit_sleep_ms=0"
exec python -m pytest -n 2 tests/test_cpp.py::test_server \
  tests/e2e/runs/test_{access,command_line,queue}.py tests/e2e/checkpoints/test_checkpoints.py \
  tests/e2e/checkpoints/test_backups.py tests/e2e/monitoring/test_{monitoring,trackers}.py \
  tests/e2e/recovery/test_recovery.py "${@:2}"
