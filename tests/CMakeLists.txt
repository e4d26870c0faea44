if(MUOND_WORKER)
  # The optimizer as a Python module, so that its tests can hold it against PyTorch.
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  Python_add_library(muond_core MODULE core/binding.cpp core/thread_communicator.cpp)
  set_target_properties(muond_core PROPERTIES
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python")
  target_compile_options(muond_core PRIVATE -O0)
  target_link_libraries(muond_core PRIVATE muond_ops LibTorch::python pybind11::headers)
  add_dependencies(muond_core muond_parts)
endif()

if(MUOND_SERVICE)
  find_package(GTest CONFIG REQUIRED)
  add_executable(server_tests
    server/job_test.cpp server/metrics_file_test.cpp server/mpirun_test.cpp server/run_store_test.cpp
    server/scheduler_test.cpp server/slurm_test.cpp server/supervisor_test.cpp)
  target_compile_options(server_tests PRIVATE -O0)
  target_link_libraries(server_tests PRIVATE muond_server GTest::gmock GTest::gtest_main)
  target_precompile_headers(server_tests PRIVATE
    <gmock/gmock.h> <filesystem> <google/protobuf/struct.pb.h>)

  add_library(faults MODULE faults/shim.cpp)
  set_target_properties(faults PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
  target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})
endif()

if(MUOND_SERVICE AND MUOND_WORKER)
  add_executable(worker_tests worker/checkpoint_test.cpp worker/data_test.cpp
    worker/engine_test.cpp worker/gpu_path_test.cpp worker/health_watch_test.cpp worker/main.cpp
    worker/overlap_test.cpp worker/session_plan_test.cpp)
  target_compile_options(worker_tests PRIVATE -O0)
  target_link_libraries(worker_tests PRIVATE muond_worker muond_mpi GTest::gmock)
  target_precompile_headers(worker_tests PRIVATE
    <ATen/core/Tensor.h> <gmock/gmock.h> <filesystem> <google/protobuf/struct.pb.h>)
endif()

# The simulator takes the place of LibTorch's CUDA half, so it needs a LibTorch without one.
if(MUOND_SERVICE AND MUOND_WORKER AND NOT TARGET LibTorch::cuda)
  add_subdirectory(simulated_gpu)
endif()

if(MUOND_FUZZ)
  add_executable(fuzz fuzz/targets.cpp
    ../models/data/input_file.cpp ../models/data/json_input.cpp ../models/data/patience.cpp
    ../models/data/safetensors.cpp ../models/data/token_file.cpp)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer -Wl,--allow-shlib-undefined)
  target_link_libraries(fuzz PRIVATE muond_job LibTorch::cpu nlohmann_json::nlohmann_json)
elseif(MUOND_SERVICE AND MUOND_WORKER)
  # Compiled here too, so that they are linted and keep up with the code.
  add_library(test_programs OBJECT consumer/main.cpp consumer/ranks.cpp fuzz/targets.cpp)
  target_compile_options(test_programs PRIVATE -O0)
  target_link_libraries(test_programs PRIVATE muond_job muond_optimizer)
endif()
