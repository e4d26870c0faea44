# The compiler of `./dev fuzz`, with the standard library of environment.yml.
name: muond-fuzz
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx
  - compiler-rt
  - gxx=15
