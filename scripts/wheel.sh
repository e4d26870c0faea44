#!/usr/bin/env bash
# ./dev wheel [--cuda]: builds the binary wheel, and prints its path.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
cd "$root"

case ${1:-} in
  --cuda) set_up cuda ;;
  "") set_up system ;;
  *) die "usage: ./dev wheel [--cuda]" ;;
esac
once "$cache/venv/.complete-wheel" scripts/wheel-requirements.txt -- \
  python -m pip install --quiet --root-user-action ignore --requirement scripts/wheel-requirements.txt
build_folder=$build_folder-wheel
configure "$build_folder" -DMUOND_WHEEL=ON -DMUOND_TESTS=OFF
build programs

work=$build_folder/wheel
programs=$work/programs
rm -rf "$work"
cmake --install "$build_folder" --strip --prefix "$work/prefix" >/dev/null
mkdir -p "$programs"/{bin,lib,libexec,licenses}
cp "$work"/prefix/bin/{muond,muonctl} python/wheel/{muon-worker,start_worker.py} "$programs/bin"
cp "$work/prefix/bin/muon-worker" "$programs/libexec"
find "$work/prefix/lib" -maxdepth 1 -type f -exec cp --target-directory "$programs/lib" {} +
python -c 'from importlib.metadata import version; print(version("torch").partition("+")[0])' \
  >"$programs/bin/torch-version"

# The host's own: PyTorch with its OpenMP, CUDA and NCCL, and Open MPI.
excluded=(--exclude={'libtorch*','libc10*','libgomp*','libcu*','libnccl*','libmpi*'})
# auditwheel copies in the other libraries, so their licences go with them.
{
  ldd "$programs"/bin/{muond,muonctl} | awk '$3 ~ /^\// { sub(".*/", "*/", $3); print $3 }'
  printf '%s\n' '*/libisal.so.2' /usr/include/utf8.h
} | sort -u |
  xargs dpkg-query --search | cut -d : -f 1 | sort -u | grep -vxE 'libc6|libgcc-s1|libstdc\+\+6' |
  xargs -I {} cp /usr/share/doc/{}/copyright "$programs/licenses/{}.txt"

MUOND_PROGRAMS=$programs python -m hatchling build --target wheel --directory "$work/plain" >/dev/null
auditwheel repair "${excluded[@]}" --wheel-dir "$work" "$work"/plain/*.whl 2>"$work/auditwheel.log" ||
  die "auditwheel failed; see $work/auditwheel.log"
echo "$work"/*.whl
