#!/usr/bin/env bash
# ./dev kit [TEXT]: packs one file that tests and times muond on a bare, offline GPU host, and prints
# its path. Its jobs train on TEXT, or on muond's own sources.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../environment.sh"
text=${1:+$(realpath "$1")}
cd "$root"

wheel=$(scripts/wheel.sh --cuda --torch 2.11)
kit=$root/build/kit
rm -rf "$kit"
mkdir -p "$kit"/{source,system}
cp "$wheel" "$kit"
git ls-files --cached --others --exclude-standard | tar --create --files-from - | tar --extract --directory "$kit/source"
if [[ -n $text ]]; then cp "$text" "$kit/text.txt"; else cat docs/*.md {core,models,server,worker}/*/*.cpp >"$kit/text.txt"; fi

# Open MPI, and what the models need to be rebuilt, as Debian installs them.
{
  dpkg-query --listfiles openmpi-bin openmpi-common libopenmpi3 libpmix2 \
    libfmt-dev libfmt9 libxxhash-dev libxxhash0 nlohmann-json3-dev
  ldd /usr/bin/orterun /usr/lib/*/{libpmix.so.2,libhwloc.so.15} |
    awk '$3 ~ /lib(event|hwloc|munge|udev|z\.)/ { print $3 }' | xargs realpath --no-symlinks |
    sed 's|^/lib/|/usr/lib/|; s|$|*|' | while read -r pattern; do compgen -G "$pattern"; done
} | grep -E '^/(etc|usr)/' | grep -vE '/share/man/|\.a$' | sort -u |
  tar --create --no-recursion --ignore-failed-read --files-from - 2>/dev/null |
  tar --extract --directory "$kit/system"

packed=$root/build/muond-kit.run
{ cat scripts/kit/unpack.sh && tar --create --gzip --directory "$kit" .; } >"$packed"
(($(stat --format %s "$packed") <= 55 * 1024 * 1024)) || die "$packed is over 55 MiB"
echo "$packed"
