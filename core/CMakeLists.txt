# The presets and the settings' keys need no LibTorch, and the daemon's resolver reads them too.
add_library(muond_presets OBJECT optim/presets.cpp optim/record.cpp)
add_dependencies(muond_presets layers)
if(NOT MUOND_WORKER)
  return()
endif()

find_package(LibTorch REQUIRED GLOBAL)
get_filename_component(torch_folder "${LibTorch_torch_cpu}" DIRECTORY)
# The wheel brings its own OpenMP runtime, and a process must have only one.
if(EXISTS "${torch_folder}/libgomp.so.1" AND NOT EXISTS "${torch_folder}/libgomp.so")
  set(OpenMP_gomp_LIBRARY "${torch_folder}/libgomp.so.1" CACHE FILEPATH "")
endif()
find_package(OpenMP REQUIRED GLOBAL COMPONENTS CXX)

set(CUDAToolkit_VERSION_MAJOR 0)
if(MUOND_CUDA)
  find_package(CUDAToolkit REQUIRED GLOBAL)
  find_package(NCCL REQUIRED GLOBAL)
endif()

# The optimizer's step. muond.torch's library compiles it too, so it uses only the part of ATen that
# python/native/aten has.
set(muond_step_sources
  base/parts.cpp comm/communicator.cpp
  kernels/cpu_kernels.cpp kernels/cpu_matmul.cpp kernels/cuda_part.cpp kernels/gpu_kernels.cpp
  kernels/kernels.cpp kernels/tiled/avx2.cpp kernels/tiled/avx512.cpp
  optim/adam_update.cpp optim/checks.cpp optim/gradient_norm.cpp optim/matrices.cpp
  optim/chosen_lines.cpp optim/muon_update.cpp optim/newton_schulz.cpp optim/ns_method.cpp optim/optimizer_state.cpp
  optim/optimizer_step.cpp optim/routing.cpp optim/settings.cpp optim/singular_range.cpp
  optim/step_probe.cpp optim/wave_variants.cpp optim/weight_average.cpp
  sharding/box.cpp sharding/element_order.cpp sharding/lane_tree.cpp sharding/shard_plan.cpp
  sharding/teams.cpp sharding/trainer_layout.cpp session_plan.cpp
  CACHE INTERNAL "")

# The triangle matmul must come from the MKL that LibTorch itself uses. The wheel hides its copy.
find_library(MUOND_MKL_INTERFACE mkl_intel_lp64 PATHS "${torch_folder}" NO_DEFAULT_PATH)
set(muond_cuda_major ${CUDAToolkit_VERSION_MAJOR} CACHE INTERNAL "")

# Gives a target that holds the step's sources the options on which its bits depend.
function(muond_compile_step target)
  # A fused multiply-add in a loop's body but not in its tail would let a shard's edge move bits.
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-semantic-interposition)
  set(kernels "${PROJECT_SOURCE_DIR}/core/kernels")
  set_source_files_properties("${kernels}/cpu_kernels.cpp" "${kernels}/tiled/avx2.cpp"
    "${kernels}/tiled/avx512.cpp" PROPERTIES
    COMPILE_OPTIONS "${fast_loops}" SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties("${kernels}/cuda_part.cpp" PROPERTIES
    COMPILE_DEFINITIONS MUOND_CUDA_MAJOR=${muond_cuda_major})
  if(MUOND_MKL_INTERFACE)
    target_compile_definitions(${target} PRIVATE MUOND_HAVE_SGEMMT)
    target_link_libraries(${target} PRIVATE "${MUOND_MKL_INTERFACE}")
  endif()
endfunction()

# The whole core. It is shared, so that other projects need only find LibTorch to link it.
add_library(muond_optimizer SHARED ${muond_step_sources}
  comm/transfer_groups.cpp comm/watchdog.cpp comm/worlds.cpp
  kernels/device_timer.cpp kernels/gpu_survey.cpp kernels/staging.cpp optim/schedule.cpp
  sharding/gradient_reducer.cpp sharding/partial_sums.cpp sharding/team_rows.cpp
  sharding/weight_publisher.cpp
  state/inherited.cpp state/row_index.cpp state/save_and_load.cpp state/tensor_map.cpp
  optimizer.cpp session.cpp session_costs.cpp $<TARGET_OBJECTS:muond_presets>)
muond_compile_step(muond_optimizer)
set_target_properties(muond_optimizer PROPERTIES EXPORT_NAME optimizer SOVERSION 0)
target_sources(muond_optimizer PUBLIC FILE_SET HEADERS BASE_DIRS include FILES
  include/muond/communicator.h include/muond/mpi.h include/muond/nccl.h include/muond/optimizer.h
  include/muond/presets.h include/muond/schedule.h include/muond/settings.h)
target_compile_features(muond_optimizer PUBLIC cxx_std_20)
target_link_libraries(muond_optimizer PUBLIC LibTorch::cpu PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_options(muond_optimizer INTERFACE -Wl,--allow-shlib-undefined)
target_precompile_headers(muond_optimizer PRIVATE <ATen/core/Tensor.h>)
install(TARGETS muond_optimizer EXPORT muond-targets FILE_SET HEADERS)

# The libraries below lie beside the core's, which loads them on first use (base/parts.h).
add_custom_target(muond_parts)

# muond_add_world(NAME LIBRARY...) makes the optional installed target muond::NAME.
function(muond_add_world name)
  add_library(muond_${name} SHARED comm/${name}_communicator.cpp)
  set_target_properties(muond_${name} PROPERTIES EXPORT_NAME ${name})
  target_link_libraries(muond_${name} PUBLIC muond_optimizer PRIVATE ${ARGN})
  install(TARGETS muond_${name} EXPORT muond-targets)
  add_dependencies(muond_parts muond_${name})
endfunction()

if(MUOND_SERVICE)
  set(mpi_is REQUIRED)
endif()
find_package(MPI ${mpi_is} GLOBAL COMPONENTS C)
if(MPI_FOUND)
  muond_add_world(mpi MPI::MPI_C)
  target_compile_definitions(muond_mpi PRIVATE OMPI_SKIP_MPICXX)
endif()

if(MUOND_CUDA)
  if(NOT TARGET LibTorch::cuda)
    message(WARNING "This LibTorch has no CUDA: the CUDA libraries compile, but cannot be loaded.")
    add_library(LibTorch::cuda INTERFACE IMPORTED GLOBAL)
    target_compile_definitions(LibTorch::cuda INTERFACE C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  endif()
  add_library(muond_hopper OBJECT kernels/cuda/hopper/symmetric_matmul.cu)
  set_target_properties(muond_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(muond_hopper PRIVATE LibTorch::stable)
  add_library(muond_cuda MODULE kernels/cuda/cublas_matmul.cpp kernels/cuda/cuda_kernels.cpp
    kernels/cuda/launch.cu $<TARGET_OBJECTS:muond_hopper>)
  set_target_properties(muond_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  string(REGEX MATCH "[0-9]+" oldest_gpu "${CMAKE_CUDA_ARCHITECTURES};0")
  target_compile_definitions(muond_cuda PRIVATE USE_CUDA MUOND_OLDEST_GPU=${oldest_gpu})
  target_link_libraries(muond_cuda PRIVATE
    LibTorch::stable LibTorch::cuda CUDA::cudart CUDA::cublasLt NCCL::nccl)
  install(TARGETS muond_cuda LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  add_dependencies(muond_parts muond_cuda)
  muond_add_world(nccl LibTorch::cuda CUDA::cudart NCCL::nccl)
endif()

# The fingerprint needs xxHash, so the installed library does without it.
if(MUOND_SERVICE)
  add_library(muond_fingerprint STATIC state/fingerprint.cpp)
  target_link_libraries(muond_fingerprint PUBLIC muond_optimizer muond_base)
endif()

include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/muond")
configure_file(../cmake/muond-config.cmake.in muond-config.cmake @ONLY)
write_basic_package_version_file(muond-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT muond-targets NAMESPACE muond:: DESTINATION "${package_folder}")
install(FILES ../cmake/FindLibTorch.cmake "${CMAKE_CURRENT_BINARY_DIR}/muond-config.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/muond-config-version.cmake" DESTINATION "${package_folder}")
