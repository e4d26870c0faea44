#!/usr/bin/env bash
# ./dev wheel [--cuda] [--torch VERSION,...]: builds the binary wheel, and prints its path. It has a
# worker for each of those versions of PyTorch, by default the newest release.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

route=system wanted=
while (($#)); do
  case $1 in
    --cuda) route=cuda ;;
    --torch)
      shift && wanted=${1:-}
      [[ $wanted =~ ^[0-9]+([.,][0-9]+)*$ ]] || die "--torch takes versions, such as 2.11,2.16.0"
      ;;
    *) die "usage: ./dev wheel [--cuda] [--torch VERSION,...]" ;;
  esac
  shift
done
set_up $route
# A second call waits for the first, as both would use the same folders.
exec {wheel_lock}>"$root/build/wheel.lock" && flock "$wheel_lock"
once "$cache/venv/.complete-wheel" scripts/wheel-requirements.txt -- \
  python -m pip install --quiet --root-user-action ignore --requirement scripts/wheel-requirements.txt

# Prints the newest release of PyTorch whose version starts with $1, or of all.
newest_release() {
  local start=${1//./\\.}
  python -m pip index versions torch 2>/dev/null | sed -n 's/^Available versions://p' | tr -d ' ' | tr , '\n' |
    cut -d + -f 1 | grep -E "^${start:-[0-9]+}(\.|$)" | sort --version-sort | tail -n 1 ||
    die "pip finds no PyTorch $1"
}

IFS=, read -ra starts <<<"$wanted"
versions=()
for start in "${starts[@]:-}"; do
  version=$(newest_release "$start")
  printf '%s\n' 2.11 "$version" | sort --version-sort --check=quiet || die "muond needs PyTorch 2.11 or later, not $version"
  versions+=("$version")
done

work=$build_folder-wheel
programs=$work/programs
rm -rf "$work"
mkdir -p "$programs"/{bin,lib,licenses}
for version in $(printf '%s\n' "${versions[@]}" | sort --version-sort --unique); do
  # Only its headers and libraries are used, so it needs none of its dependencies.
  torch=$cache/torch-$version
  [[ -d $torch ]] || python -m pip install --quiet --root-user-action ignore --no-deps --target "$torch" "torch==$version" >&2
  build_folder=$work-$version
  configure "$build_folder" -DMUOND_WHEEL=ON -DMUOND_TESTS=OFF -DLibTorch_ROOT="$torch/torch"
  build programs
  cmake --install "$build_folder" --strip --prefix "$work/prefix" >/dev/null
  worker=$programs/workers/$version
  mkdir -p "$worker"/{bin,lib}
  mv "$work/prefix/bin/muon-worker" "$worker/bin"
  # These need no particular PyTorch, so the last build's stay.
  mv "$work"/prefix/bin/{muond,muonctl} "$programs/bin"
  mv "$work/prefix/lib/libmuond_torch.so" "$programs/lib"
  if [[ $route == cuda ]]; then cp "$work/prefix/lib/libmuond_cuda.so" "$programs/lib"; fi
  find "$work/prefix/lib" -maxdepth 1 -type f -exec mv --target-directory "$worker/lib" {} +
done
cp python/wheel/{muon-worker,start_worker.py} "$programs/bin"

# The host's own: PyTorch with its OpenMP, CUDA and NCCL, and Open MPI.
excluded=(--exclude={'libtorch*','libc10*','libgomp*','libcu*','libnccl*','libmpi*'})
# auditwheel copies in the other libraries, so their licences go with them.
{
  ldd "$programs"/bin/{muond,muonctl} | awk '$3 ~ /^\// { sub(".*/", "*/", $3); print $3 }'
  printf '%s\n' '*/libisal.so.2' /usr/include/utf8.h
} | sort -u |
  xargs dpkg-query --search | cut -d : -f 1 | sort -u | grep -vxE 'libc6|libgcc-s1|libstdc\+\+6' |
  xargs -I {} cp /usr/share/doc/{}/copyright "$programs/licenses/{}.txt"

MUOND_PROGRAMS=$programs python -m pip wheel --quiet --no-deps --wheel-dir "$work/plain" . >&2
auditwheel repair "${excluded[@]}" --wheel-dir "$work" "$work"/plain/*.whl 2>"$work/auditwheel.log" ||
  die "auditwheel failed; see $work/auditwheel.log"
echo "$work"/*.whl
