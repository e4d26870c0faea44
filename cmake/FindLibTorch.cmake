# Finds LibTorch in a conda environment or inside a PyTorch wheel (give its `torch` folder as
# LibTorch_ROOT: on CMAKE_PREFIX_PATH, its own protoc would be found). Defines LibTorch::cpu and
# LibTorch::stable, and LibTorch::cuda and LibTorch::python where present.
#
# PyTorch's own TorchConfig.cmake is not used: for a CUDA wheel it demands a CUDA toolkit even in a
# CPU build, and it puts the wheel's private copies of protobuf and fmt ahead of the system's.
find_path(LibTorch_INCLUDE_DIR ATen/ATen.h)
foreach(name c10 torch_cpu c10_cuda torch_cuda torch_python)
  find_library(LibTorch_${name} ${name})
endforeach()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_torch_cpu LibTorch_c10 LibTorch_INCLUDE_DIR)

if(LibTorch_FOUND AND NOT TARGET LibTorch::cpu)
  add_library(LibTorch::cpu INTERFACE IMPORTED)
  target_compile_options(LibTorch::cpu INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:SHELL:-idirafter '${LibTorch_INCLUDE_DIR}'>"
    "$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-isystem '${LibTorch_INCLUDE_DIR}'>")
  target_link_libraries(LibTorch::cpu INTERFACE ${LibTorch_torch_cpu} ${LibTorch_c10})

  # With this definition, the headers refuse all that is not in the stable ABI of PyTorch 2.11.
  add_library(LibTorch::stable INTERFACE IMPORTED)
  target_compile_definitions(LibTorch::stable INTERFACE TORCH_TARGET_VERSION=0x020b000000000000)
  target_compile_options(LibTorch::stable INTERFACE
    $<TARGET_PROPERTY:LibTorch::cpu,INTERFACE_COMPILE_OPTIONS>)
  # Not c10, which in a wheel exports parts of libstdc++ that the linker would take from there.
  target_link_libraries(LibTorch::stable INTERFACE ${LibTorch_torch_cpu})

  if(LibTorch_torch_cuda)
    add_library(LibTorch::cuda INTERFACE IMPORTED)
    # No symbol of torch_cuda is named; loading it is what registers the CUDA operators.
    target_link_libraries(LibTorch::cuda INTERFACE
      "-Wl,--push-state,--no-as-needed" ${LibTorch_torch_cuda} "-Wl,--pop-state" ${LibTorch_c10_cuda})
  endif()
  if(LibTorch_torch_python)
    add_library(LibTorch::python INTERFACE IMPORTED)
    target_link_libraries(LibTorch::python INTERFACE ${LibTorch_torch_python} LibTorch::cpu)
  endif()
endif()
