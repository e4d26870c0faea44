# The CPU build as a conda package, from the checkout that holds this file:
#   rattler-build build --recipe deploy/conda --channel conda-forge --output-dir ../muond-channel
package:
  name: muond
  version: 0.3.0

source:
  path: ../..

build:
  script:
    - >-
      cmake -S . -B package-build -G Ninja ${CMAKE_ARGS} -DCMAKE_INSTALL_PREFIX="$PREFIX"
      -DCMAKE_PREFIX_PATH="$PREFIX" -DMUOND_TESTS=OFF -DMUOND_MPIRUN:STRING=mpirun
    - cmake --build package-build --parallel "$CPU_COUNT"
    - cmake --install package-build

requirements:
  build:
    - gcc_linux-64 15.*
    - gxx_linux-64 15.*
    - sysroot_linux-64 2.34.*
    - cmake >=3.25
    - ninja
    - pkg-config
  host:
    - libtorch ==2.14.1 cpu_mkl*
    - libabseil
    - libgrpc 1.83.*
    - libprotobuf
    - openmpi 5.0.*
    - yaml-cpp 0.8.*
    - fmt
    - spdlog 1.17.*
    - cli11 2.*
    - sqlitecpp 3.3.*
    - libsqlite
    - nlohmann_json 3.12.*
    - xxhash 0.8.*
    - isa-l
    - utfcpp
    - cpp-httplib
    - openssl
    - zlib
    - prometheus-cpp
  run:
    # It calls this build's MKL, and one function that LibTorch exports without a header.
    - libtorch ==2.14.1 cpu_mkl*

tests:
  - script:
      - export MUOND_HOME="$PWD/home"
      - muonctl init --data "$PREFIX/share/muond/docs/keys.md"
      - muonctl submit job.yaml --set resources.ranks=2 --wait
      - muonctl shutdown

about:
  summary: A distributed training daemon for the hybrid Muon + AdamW optimizer
