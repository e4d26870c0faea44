#!/usr/bin/env bash
# ./dev release [SUITE...]: every suite that needs no GPU, or the named ones. It goes on after a
# failure, keeps each suite's output in build/release, and ends with one line for each.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

last_release=e395c08
tree=$root/build/release/last

# The last release's tree, with this build in the place of its own.
enter_last_release() {
  build all
  rm -rf "$tree" && mkdir -p "$tree"
  git archive "$last_release" | tar -x -C "$tree" --exclude=client
  cd "$tree"
  PYTHONPATH=${PYTHONPATH/$root\/tests/$tree/tests}
}

# The last release's manual and examples. Of its tests, only those that run them are taken, since
# the others reach for what was never public.
released_programs() {
  local job
  set_up && set_up_frameworks && enter_last_release
  python -m pytest -n 2 -m '' \
    -k '(manual or python_client or lines_train or script_trains) and not (key_reference or every_link)' \
    tests/e2e/test_{manual,python_client}.py tests/pytorch/test_install.py \
    tests/frameworks/test_{keras,optax}.py

  export MUOND_HOME=$tree/home
  cat docs/*.md >input.txt
  python configs/exported/classifier.py
  python configs/exported/potential.py
  python configs/tasks/draft_head.py distilbert/distilgpt2 input.txt configs/tasks/made/states
  for job in configs/{exported,tasks}/*.yaml; do muonctl submit "$job" --until 3 --wait; done
  muonctl shutdown
}

released_deepmd_example() {
  set_up_deepmd && enter_last_release
  ln -s "$root" client # The test installs the package from there.
  python -m pytest -m deepmd tests/deepmd_kit/test_page.py
}

# pip has a later transformers than conda-forge, and most users install from there.
tests_on_the_system_route() {
  set_up system && set_up_frameworks && build all
  python -m pytest -n 2
}

kit_on_the_cpu() {
  local kit
  kit=$(./dev kit)
  # The kit's time limits are for a GPU host with 16 cores.
  for command in correctness speed baselines; do scripts/kit/prove.sh "$kit" "$command" --slower 10; done
}

run() {
  case $1 in
    tests) ./dev test ;;
    system) tests_on_the_system_route ;;
    lint) ./dev lint ;;
    slow) ./dev test -m 'slow and not (gpu or deepmd)' ;;
    slow-simulator) ./dev test --simulated-gpu -m 'slow and gpu' ;;
    # The marker `slow` has the installs from a git URL.
    deepmd | slurm | wheel | stranger) ./dev test -m "$1" ;;
    released) released_programs ;;
    released-deepmd) released_deepmd_example ;;
    kit) kit_on_the_cpu ;;
    addresses) ./dev sanitize ;;
    threads) ./dev sanitize thread ;;
    fuzz) ./dev fuzz 30 ;;
    *) die "there is no suite $1; there are: ${all[*]}" ;;
  esac
}

all=(tests system lint slow slow-simulator released deepmd released-deepmd slurm wheel stranger kit
  addresses threads fuzz)
[[ $# -gt 0 ]] || set -- "${all[@]}"
command -v dpkg-query >/dev/null || die "the release's suites need Debian"
# Without these, the tests of two hosts and the dashboard skip, and the suites of Slurm and the kit fail.
install_debian_packages <(cat scripts/{test,release}-packages.txt) --no-install-recommends
mkdir -p build/release
verdicts=() status=0
for suite in "$@"; do
  say "running $suite"
  SECONDS=0 log=build/release/$suite.log
  # In a condition, the suite's own commands would go on after a failure.
  set +e
  (
    set -e
    run "$suite"
  ) >"$log" 2>&1
  failed=$?
  set -e
  ((failed)) && verdict=FAILED status=1 || verdict=passed
  verdicts+=("$(printf '%-15s %s in %4d s  %.100s' "$suite" "$verdict" "$SECONDS" "$(tail -n 1 "$log")")")
done
printf '%s\n' "${verdicts[@]}"
exit "$status"
