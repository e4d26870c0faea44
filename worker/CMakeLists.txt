find_package(LibTorch REQUIRED GLOBAL)
get_filename_component(torch_folder "${LibTorch_torch_cpu}" DIRECTORY)
# The wheel brings its own OpenMP runtime, and a process must have only one.
if(EXISTS "${torch_folder}/libgomp.so.1" AND NOT EXISTS "${torch_folder}/libgomp.so")
  set(OpenMP_gomp_LIBRARY "${torch_folder}/libgomp.so.1" CACHE FILEPATH "")
endif()
find_package(OpenMP REQUIRED GLOBAL COMPONENTS CXX)

# The optimizer, with its sharding and the communicator's interface. It needs LibTorch alone.
add_library(muond_optim STATIC
  ../core/comm/communicator.cpp
  ../core/kernels/bf16_product.cpp ../core/kernels/cpu_kernels.cpp ../core/kernels/cpu_product.cpp ../core/kernels/kernels.cpp
  ../core/optim/lr_schedule.cpp ../core/optim/magma.cpp
  ../core/optim/muon_update.cpp ../core/optim/newton_schulz.cpp ../core/optim/normuon.cpp ../core/optim/ns_method.cpp
  ../core/optim/optimizer_state.cpp ../core/optim/routing.cpp ../core/optim/settings.cpp ../core/session.cpp
  ../core/optim/step_probe.cpp
  ../core/sharding/gradient_reducer.cpp ../core/sharding/shard_plan.cpp ../core/sharding/weight_publisher.cpp)
target_link_libraries(muond_optim PUBLIC LibTorch::cpu PRIVATE OpenMP::OpenMP_CXX)
target_include_directories(muond_optim PUBLIC ../core/include)
target_precompile_headers(muond_optim PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<ATen/core/Tensor.h$<ANGLE-R>>")
# A fused multiply-add in a loop's body but not in its tail would let a shard's edge move bits.
target_compile_options(muond_optim PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
set_source_files_properties(../core/kernels/bf16_product.cpp ../core/kernels/cpu_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math" SKIP_PRECOMPILE_HEADERS ON)

# The triangle product must come from the MKL that LibTorch itself uses. The wheel hides its copy.
find_library(MUOND_MKL_INTERFACE mkl_intel_lp64 PATHS "${torch_folder}" NO_DEFAULT_PATH)
if(MUOND_MKL_INTERFACE)
  target_compile_definitions(muond_optim PRIVATE MUOND_HAVE_SGEMMT)
  target_link_libraries(muond_optim PRIVATE "${MUOND_MKL_INTERFACE}")
  target_link_options(muond_optim INTERFACE -Wl,--allow-shlib-undefined)
endif()

if(MUOND_CUDA)
  find_package(CUDAToolkit REQUIRED GLOBAL)
  find_package(NCCL REQUIRED GLOBAL)
  add_library(muond_cuda OBJECT
    ../core/comm/nccl_communicator.cpp
    ../core/kernels/cuda/cublas_product.cpp ../core/kernels/cuda/cuda_kernels.cpp ../core/kernels/cuda/launch.cu)
  target_include_directories(muond_cuda PRIVATE ../core/include)
  target_compile_options(muond_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
  target_link_libraries(muond_cuda PUBLIC LibTorch::cpu CUDA::cudart CUDA::cublasLt NCCL::nccl)
  # cuBLAS and cuBLASLt must be of one version, so the wheel's go ahead of the toolkit's.
  find_file(MUOND_WHEEL_CUBLASLT libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}
    PATHS "${torch_folder}/../../nvidia" PATH_SUFFIXES cu${CUDAToolkit_VERSION_MAJOR}/lib cublas/lib
    NO_DEFAULT_PATH)
  if(MUOND_WHEEL_CUBLASLT)
    cmake_path(GET MUOND_WHEEL_CUBLASLT PARENT_PATH wheel_cuda_folder)
    target_link_options(muond_cuda INTERFACE "LINKER:--disable-new-dtags,-rpath,${wheel_cuda_folder}")
  endif()
  target_link_libraries(muond_optim PRIVATE muond_cuda)
  if(TARGET LibTorch::cuda)
    target_link_libraries(muond_optim PUBLIC LibTorch::cuda)
  else()
    message(WARNING "This LibTorch has no CUDA: muond_cuda compiles, but nothing can link it.")
    target_compile_definitions(muond_cuda PRIVATE C10_CUDA_NO_CMAKE_CONFIGURE_FILE)
  endif()
else()
  target_sources(muond_optim PRIVATE ../core/comm/no_nccl.cpp ../core/kernels/no_cuda.cpp)
endif()

# What other projects link, as muond::optimizer. It is shared, so they need only find LibTorch.
add_library(muond_optimizer SHARED ../core/optimizer.cpp)
set_target_properties(muond_optimizer PROPERTIES EXPORT_NAME optimizer SOVERSION 0)
target_sources(muond_optimizer PUBLIC FILE_SET HEADERS BASE_DIRS ../core/include FILES
  ../core/include/muond/communicator.h ../core/include/muond/optimizer.h ../core/include/muond/settings.h)
target_compile_features(muond_optimizer PUBLIC cxx_std_20)
target_link_libraries(muond_optimizer PUBLIC LibTorch::cpu PRIVATE muond_optim)
target_link_options(muond_optimizer INTERFACE -Wl,--allow-shlib-undefined)
install(TARGETS muond_optimizer EXPORT muond-targets FILE_SET HEADERS)

include(CMakePackageConfigHelpers)
set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/muond")
configure_file(../cmake/muond-config.cmake.in muond-config.cmake @ONLY)
write_basic_package_version_file(muond-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT muond-targets NAMESPACE muond:: DESTINATION "${package_folder}")
install(FILES ../cmake/FindLibTorch.cmake "${CMAKE_CURRENT_BINARY_DIR}/muond-config.cmake"
  "${CMAKE_CURRENT_BINARY_DIR}/muond-config-version.cmake" DESTINATION "${package_folder}")

# The decoder's fused operators, which also need LibTorch alone.
add_library(muond_ops STATIC ../models/decoder/ops.cpp ../core/kernels/row_kernels.cpp)
target_link_libraries(muond_ops PUBLIC muond_optim PRIVATE OpenMP::OpenMP_CXX)
set_source_files_properties(../core/kernels/row_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-trapping-math")

if(MUOND_SERVICE)
  set(mpi_is REQUIRED)
endif()
find_package(MPI ${mpi_is} GLOBAL COMPONENTS C)
if(MPI_FOUND)
  add_library(muond_mpi STATIC ../core/comm/mpi_communicator.cpp)
  target_compile_definitions(muond_mpi PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(muond_mpi PUBLIC muond_optim PRIVATE MPI::MPI_C)
endif()

if(MUOND_SERVICE)
  add_library(muond_worker STATIC
    ../core/comm/agree.cpp checkpoint/checkpoint_reader.cpp checkpoint/checkpoint_writer.cpp
    checkpoint/export.cpp checkpoint/restore.cpp checkpoint/snapshot.cpp
    ../models/data/corpus.cpp ../models/data/input_file.cpp ../models/data/safetensors.cpp ../models/data/sample_order.cpp
    ../models/data/tensor_dataset.cpp ../models/data/token_dataset.cpp ../models/data/token_file.cpp
    job/job_settings.cpp
    ../models/decoder/decoder.cpp ../models/decoder/decoder_layout.cpp ../models/decoder/decoder_pass.cpp ../models/exported_workload.cpp
    ../models/decoder/language_workload.cpp ../models/decoder/pretrained.cpp ../models/replay_workload.cpp ../models/workload.cpp
    train/daemon_link.cpp train/engine.cpp train/environment.cpp train/event_file.cpp
    train/health_watch.cpp train/journal.cpp ../models/lane_runner.cpp train/planner.cpp
    train/starting_point.cpp train/training_loop.cpp)
  target_link_libraries(muond_worker
    PUBLIC muond_mpi muond_ops muond_common PRIVATE muond_events nlohmann_json::nlohmann_json)
  target_precompile_headers(muond_worker PRIVATE
    <ATen/core/Tensor.h> <fmt/format.h> <filesystem> <google/protobuf/message.h>
    <google/protobuf/struct.pb.h>)

  add_executable(muon-worker main.cpp)
  target_link_libraries(muon-worker PRIVATE muond_worker)
  install(TARGETS muon-worker)
endif()
