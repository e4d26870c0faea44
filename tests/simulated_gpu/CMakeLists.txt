# The product's own CUDA and NCCL code, on stand-ins for the libraries that it calls.
set(core "${PROJECT_SOURCE_DIR}/core")
add_library(simulated_gpu MODULE
  address_space.cpp allocators.cpp attention_stand_ins.cpp backend.cpp counts.cpp cublas.cpp
  cuda_runtime.cpp entry.cpp hopper.cpp kernels.cpp layer_stand_ins.cpp links.cpp matmul_stand_ins.cpp
  nccl.cpp operators.cpp tensors.cpp thread_block.cpp timeline.cpp
  "${core}/comm/nccl_communicator.cpp" "${core}/kernels/cuda/cublas_matmul.cpp"
  "${core}/kernels/cuda/cuda_kernels.cpp" "${PROJECT_SOURCE_DIR}/models/decoder/kernels/cuda_entry.cpp")
target_include_directories(simulated_gpu SYSTEM BEFORE PRIVATE include)
target_link_libraries(simulated_gpu PRIVATE muond_optimizer nlohmann_json::nlohmann_json)
target_precompile_headers(simulated_gpu PRIVATE <ATen/core/Tensor.h>)
target_compile_options(simulated_gpu PRIVATE -fno-semantic-interposition)

set_source_files_properties("${core}/kernels/cuda/cuda_kernels.cpp" PROPERTIES
  COMPILE_DEFINITIONS "USE_CUDA;MUOND_OLDEST_GPU=80;muond_cuda_entry=muond_real_cuda_entry"
  SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(hopper.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS -O3)
set(aligned "-fsanitize=alignment;-fsanitize-undefined-trap-on-error;-fno-strict-aliasing")
set_source_files_properties(kernels.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;-ffp-contract=off;-Wno-unknown-pragmas;${aligned}")
# The fortified `_longjmp` refuses to change stacks.
set_source_files_properties(thread_block.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-O2;-U_FORTIFY_SOURCE")
