# Everything that builds, tests and lints muond. `./dev` creates this environment on demand.
name: muond
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain
  - gxx=15
  - cxx-compiler
  - cmake>=3.25
  - ninja
  - ccache
  - pkg-config
  # Libraries
  - libtorch=2.14.1=cpu_mkl*
  - libgrpc=1.83
  - openmpi=5.0
  - yaml-cpp=0.8
  - spdlog=1.17
  - cli11=2
  - sqlitecpp=3.3
  - nlohmann_json=3.12
  - xxhash=0.8
  - utfcpp
  - isa-l
  - cpp-httplib
  - prometheus-cpp
  # Tests and benchmarks
  - gtest
  - grpcurl
  - prometheus
  - pybind11
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - transformers=5
  - safetensors
  - pyyaml
  - pytest
  - pytest-xdist
  - pip
