#!/usr/bin/env bash
# Installs an unpacked kit's wheel and Open MPI beside it, and hands over to run.py. It uses the
# `python3` on PATH, and downloads nothing.
set -euo pipefail

kit=$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)
python=$(command -v "${PYTHON:-python3}")
libraries=$kit/system/usr/lib/x86_64-linux-gnu

if [[ ! -x $kit/site/bin/mpirun ]]; then
  "$python" -m pip install --quiet --root-user-action ignore --no-index --no-deps --target "$kit/site" "$kit"/*.whl
  # Debian's Open MPI, moved. Its parts for networks that this host lacks fail to load, in silence.
  cat >"$kit/site/bin/mpirun" <<MPIRUN
#!/bin/sh
export OPAL_DESTDIR='$kit/system' PMIX_DESTDIR='$kit/system'
export LD_LIBRARY_PATH='$libraries'\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}
export OMPI_MCA_mca_base_component_show_load_errors=0 PMIX_MCA_mca_base_component_show_load_errors=0
export OMPI_MCA_plm_rsh_agent=false
exec '$kit/system/usr/bin/orterun' "\$@"
MPIRUN
  chmod +x "$kit/site/bin/mpirun"
fi

export PATH=$kit/site/bin:$PATH:/usr/local/cuda/bin
export PYTHONPATH=$kit/site:$kit/build/python
export MUOND_KIT=$kit MUOND_TEST_TEXT=$kit/text.txt
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
exec "$python" "$kit/source/scripts/kit/run.py" "$@"
