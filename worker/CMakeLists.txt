set(stamp "${CMAKE_CURRENT_BINARY_DIR}/stamp/build_stamp.h")
execute_process(COMMAND git rev-parse --absolute-git-dir WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  OUTPUT_VARIABLE git_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
file(GLOB commit_log "${git_folder}/logs/HEAD")
add_custom_command(OUTPUT "${stamp}" DEPENDS ${muond_sources} ${commit_log} VERBATIM
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DOUT=${stamp}"
    -P "${PROJECT_SOURCE_DIR}/cmake/BuildStamp.cmake")

add_library(muond_worker STATIC
  checkpoint/best_checkpoints.cpp
  checkpoint/checkpoint_reader.cpp checkpoint/checkpoint_writer.cpp checkpoint/export.cpp
  checkpoint/export_config.cpp checkpoint/snapshot.cpp checkpoint/upgrade.cpp
  job/fork_rates.cpp job/job_inputs.cpp job/job_routes.cpp job/job_settings.cpp job/job_workload.cpp
  report/daemon_link.cpp report/event_file.cpp report/failures.cpp report/health_watch.cpp
  report/journal.cpp report/rate_notes.cpp report/sample_list.cpp
  report/side_files.cpp report/step_profile.cpp
  report/task_scalars.cpp
  train/build.cpp train/engine.cpp train/environment.cpp train/evaluation.cpp
  train/explanation.cpp train/generation.cpp train/hidden_state.cpp train/kernel_check.cpp
  train/peak_rate.cpp train/planner.cpp train/rank_plans.cpp train/starting_point.cpp train/training_loop.cpp
  train/user_signals.cpp train/world.cpp "${stamp}")
target_include_directories(muond_worker PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/stamp")
find_library(ISAL_LIBRARY isal REQUIRED)
target_link_libraries(muond_worker
  PUBLIC muond_models muond_fingerprint muond_common
  PRIVATE muond_events nlohmann_json::nlohmann_json "${ISAL_LIBRARY}")
target_precompile_headers(muond_worker PRIVATE
  <ATen/core/Tensor.h> <fmt/format.h> <filesystem> <google/protobuf/message.h>
  <google/protobuf/struct.pb.h>)

# Shared, so that a Python process can be a rank too.
add_library(muond_rank SHARED commands.cpp python_process.cpp)
target_link_libraries(muond_rank PRIVATE muond_worker)
target_link_options(muond_rank PRIVATE -Wl,-Bsymbolic-functions)

add_executable(muon-worker main.cpp)
target_link_libraries(muon-worker PRIVATE muond_rank)
target_link_options(muon-worker PRIVATE -Wl,--allow-shlib-undefined)
add_dependencies(muon-worker muond_parts)
install(TARGETS muon-worker muond_rank)
