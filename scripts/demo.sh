#!/usr/bin/env bash
# ./dev demo [TEXT]: the example job, paused half way and resumed.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

if [[ $# -gt 0 ]]; then
  text=$1
else
  text=$root/build/demo.txt
  # Written once, since a run refuses to resume on data that has changed.
  if [[ ! -s $text ]]; then
    (cd "$root" && find README.md docs client common core models server worker -type f \
      \( -name '*.md' -o -name '*.cpp' -o -name '*.h' \) | sort | xargs cat) >"$text"
  fi
fi

ranks=2
# `device: auto` gives each rank a GPU, where there are any.
if muonctl status | grep -q 'slots .* of 1 GPUs'; then ranks=1; fi

echo "Training a small Llama on $text with Muon + AdamW, on $ranks ranks, up to step 150 of 300." >&2
run=$(muonctl submit "$root/configs/shakespeare.yaml" --set name=demo --set "data.train=$text" \
  --set "resources.ranks=$ranks" --until 150 --wait)
echo "The workers are gone. New ones go on from the checkpoint, bit for bit." >&2
muonctl resume "$run" --wait >/dev/null

cat <<NEXT

The job, metrics and checkpoints are in $(muonctl inspect "$run" | sed -n 's/^run_dir *//p')

Next:
  ./dev exec muonctl inspect $run
  ./dev exec muonctl metrics $run --format csv
  ./dev exec muonctl export $run my-model
  ./dev exec muonctl submit configs/shakespeare.yaml --set data.train=YOUR.txt --wait
NEXT
