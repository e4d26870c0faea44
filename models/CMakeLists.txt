# The decoder's operators need only the core, so they can be tested on a host with LibTorch alone.
set(cpu_kernels decoder/kernels/causal_attention.cpp decoder/kernels/row_kernels.cpp)
add_library(muond_ops STATIC ${cpu_kernels} decoder/attention.cpp decoder/expert_ops.cpp
  decoder/gpu_attention.cpp decoder/hopper_attention.cpp decoder/joined.cpp decoder/matmuls.cpp
  decoder/ops.cpp)
target_link_libraries(muond_ops PUBLIC muond_optimizer PRIVATE OpenMP::OpenMP_CXX)
# These kernels never see a shard, so they may fuse a multiply and an add.
set_source_files_properties(${cpu_kernels} PROPERTIES
  COMPILE_OPTIONS "${fast_loops};-ffp-contract=fast;-fno-semantic-interposition")
if(MUOND_CUDA)
  add_library(muond_decoder_hopper OBJECT decoder/kernels/hopper/launch_attention.cu)
  set_target_properties(muond_decoder_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(muond_decoder_hopper PRIVATE LibTorch::cpu)
  add_library(muond_decoder_cuda MODULE decoder/kernels/cuda_entry.cpp decoder/kernels/launch_rows.cu
    $<TARGET_OBJECTS:muond_decoder_hopper>)
  set_target_properties(muond_decoder_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
  target_link_libraries(muond_decoder_cuda PRIVATE LibTorch::cpu LibTorch::cuda CUDA::cudart)
  install(TARGETS muond_decoder_cuda LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
  add_dependencies(muond_parts muond_decoder_cuda)
endif()
if(NOT MUOND_SERVICE AND NOT MUOND_MODELS)
  return()
endif()

# Shared, so that it can be rebuilt under a worker on a host that has no gRPC to link one with.
add_library(muond_models SHARED
  data/conversation_file.cpp data/conversations.cpp
  data/corpus.cpp data/input_file.cpp data/json_input.cpp data/patience.cpp data/safetensors.cpp
  data/sample_order.cpp data/tensor_dataset.cpp data/token_dataset.cpp data/token_file.cpp
  data/record_places.cpp data/vocabulary.cpp
  decoder/decoder.cpp decoder/decoder_cost.cpp decoder/decoder_experts.cpp
  decoder/decoder_latent.cpp decoder/decoder_layout.cpp decoder/decoder_pass.cpp
  decoder/expert_exchange.cpp
  decoder/language_workload.cpp decoder/pretrained.cpp decoder/random_start.cpp decoder/self_check.cpp
  python/interpreter.cpp python/python_workload.cpp
  buffers.cpp exported_workload.cpp lane_runner.cpp model_weights.cpp qk_clip.cpp replay_workload.cpp
  weights_file.cpp workload.cpp)
target_link_libraries(muond_models
  PUBLIC muond_optimizer muond_base PRIVATE muond_ops nlohmann_json::nlohmann_json)
target_precompile_headers(muond_models PRIVATE <ATen/core/Tensor.h> <fmt/format.h> <filesystem>)
install(TARGETS muond_models)
