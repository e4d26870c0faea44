find_package(absl CONFIG REQUIRED GLOBAL)
find_package(CLI11 CONFIG REQUIRED GLOBAL)
find_package(spdlog CONFIG REQUIRED GLOBAL)
find_package(SQLiteCpp CONFIG REQUIRED GLOBAL)
find_package(yaml-cpp CONFIG REQUIRED GLOBAL)
find_package(prometheus-cpp CONFIG REQUIRED GLOBAL)
# Debian's package has no CMake file.
find_package(httplib CONFIG QUIET GLOBAL)
if(NOT TARGET httplib::httplib)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(httplib REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)
  add_library(httplib::httplib ALIAS PkgConfig::httplib)
endif()
# A package sets this to a bare name, which is then looked for beside muond. A wheel names none.
if(NOT MUOND_WHEEL)
  find_program(MUOND_MPIRUN mpirun REQUIRED DOC "The launcher of the Open MPI that muond::mpi links")
endif()

# From a job's text to the resolved job.
add_library(muond_job STATIC
  job/deepmd_blocks.cpp job/hugging_face_config.cpp job/model_folder.cpp job/resolve_decoder.cpp
  job/resolve_evaluation.cpp job/resolve_job.cpp job/resolve_optimizer.cpp job/resolve_python.cpp job/search_space.cpp
  job/job_paths.cpp job/written_job.cpp
  schema/arguments.cpp schema/binder.cpp schema/key_reference.cpp schema/keys.cpp
  schema/optimizer_tables.cpp schema/origins.cpp schema/scalars.cpp schema/yaml_tree.cpp)
# yaml-cpp's target has a namespace from 0.8 on.
target_link_libraries(muond_job PUBLIC muond_common PRIVATE absl::strings nlohmann_json::nlohmann_json
  $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
target_precompile_headers(muond_job PRIVATE
  <filesystem> <fmt/ranges.h> <google/protobuf/descriptor.pb.h> <google/protobuf/struct.pb.h>)

add_library(muond_server STATIC
  daemon.cpp daemon_config.cpp
  http/api.cpp http/http_server.cpp http/prometheus.cpp
  launch/attempt_monitor.cpp launch/background_command.cpp launch/caller.cpp launch/children.cpp
  launch/diagnosis.cpp launch/helper_process.cpp
  launch/host_prober.cpp launch/hosts.cpp launch/local_launcher.cpp launch/model_helper.cpp
  launch/mpirun.cpp launch/process_session.cpp
  rpc/gate.cpp rpc/services.cpp
  runs/backup/backups.cpp runs/backup/folder_place.cpp runs/backup/follower.cpp runs/backup/restore.cpp
  runs/backup/restored_files.cpp runs/backup/run_files.cpp runs/backup/staging.cpp runs/backup/store_place.cpp
  runs/intake/admission.cpp runs/intake/intake.cpp runs/intake/intake_sweep.cpp runs/intake/preparer.cpp
  runs/scheduling/cluster.cpp runs/scheduling/scheduler.cpp runs/scheduling/supervisor.cpp
  runs/scheduling/slurm_cluster.cpp runs/scheduling/supervisor_loop.cpp
  runs/store/divergence.cpp runs/store/model_files.cpp runs/store/named_links.cpp
  runs/store/outside_states.cpp runs/store/run_checkpoints.cpp
  runs/store/run_records.cpp runs/store/run_state.cpp runs/store/run_store.cpp
  runs/tools/explainer.cpp runs/tools/export_files.cpp runs/tools/export_target.cpp
  runs/tools/installation.cpp runs/tools/many_runs.cpp runs/tools/run_evaluation.cpp
  runs/tools/sweep_ranking.cpp runs/tools/token_cache.cpp runs/tools/trackers.cpp
  slurm/batch_job.cpp slurm/slurm_launcher.cpp slurm/slurm_queue.cpp
  slurm/slurm_request.cpp)
set_source_files_properties(launch/mpirun.cpp PROPERTIES
  COMPILE_DEFINITIONS MUOND_MPIRUN="${MUOND_MPIRUN}")
target_link_libraries(muond_server
  PUBLIC muond_job spdlog::spdlog
  PRIVATE muond_health absl::strings absl::time gRPC::grpc++_reflection SQLiteCpp
    httplib::httplib nlohmann_json::nlohmann_json prometheus-cpp::core ${CMAKE_DL_LIBS})
muond_embed(muond_server dashboard_files
  dashboard/index.html dashboard/style.css dashboard/app.js dashboard/charts.js dashboard/dom.js
  dashboard/curves.js dashboard/explain.js dashboard/list.js dashboard/run.js dashboard/sweep.js)
set_source_files_properties(http/http_server.cpp PROPERTIES COMPILE_OPTIONS -O0 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(muond_server PRIVATE
  <filesystem> <fmt/ranges.h> <spdlog/spdlog.h> <google/protobuf/descriptor.pb.h>
  <google/protobuf/struct.pb.h>)

add_executable(muond main.cpp)
target_link_libraries(muond PRIVATE muond_server CLI11::CLI11)
install(TARGETS muond)
