#!/usr/bin/env bash
# prove.sh [KIT COMMAND [ARGUMENT...]]: runs a kit with `--device cpu` in a root that has only what a bare GPU host
# has, and no network. Without a kit it only makes the root. Needs root, debootstrap and micromamba.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../environment.sh"
bare=$cache/bare-root

make_root() {
  rm -rf "$bare"
  # A later Debian than the one that builds the kit, so that the kit cannot lean on their likeness.
  debootstrap --variant=minbase --include=g++,make,xz-utils trixie "$bare" >/dev/null
  "$(conda_tool)" create --yes --quiet --prefix "$bare/opt/python" --channel conda-forge python=3.12 pip
  "$bare/opt/python/bin/python" -m pip install --quiet --root-user-action ignore \
    --requirement "$root/scripts/kit/host-requirements.txt"
  # Scripts in that folder name its path outside the root.
  mkdir -p "$bare/$bare" && ln -s /opt "$bare/$bare/opt"
}
once "$bare/.complete" "$root/scripts/kit/host-requirements.txt" -- make_root
[[ $# -gt 0 ]] || exit 0

cp "$1" "$bare/root/muond-kit.run"
shift
toolkit=$(dirname "$(dirname "$(realpath "$(PATH=$PATH:/usr/local/cuda/bin command -v nvcc)")")")
mkdir -p "$bare/usr/local/cuda"
# shellcheck disable=SC2016
exec unshare --mount --net bash -euc '
  ip link set lo up
  mount --bind -o ro "$1" "$0/usr/local/cuda"
  for folder in dev proc sys; do mount --rbind "/$folder" "$0/$folder"; done
  exec chroot "$0" env -i -C /root HOME=/root PATH=/opt/python/bin:/usr/bin \
    sh muond-kit.run --device cpu "${@:2}"' "$bare" "$toolkit" "$@"
