find_package(CLI11 CONFIG REQUIRED GLOBAL)

add_executable(muonctl
  backup.cpp commands.cpp compare.cpp completion.cpp connection.cpp doctor.cpp explain.cpp export.cpp
  export_folder.cpp fine_tuning_job.cpp incoming_folder.cpp init.cpp
  main.cpp many_runs.cpp plan_report.cpp
  preparation_line.cpp progress_bar.cpp reports.cpp requests.cpp run_here.cpp sweep.cpp text.cpp)
muond_embed(muonctl starter_job starter.yaml starter_fine_tune.yaml)
muond_embed(muonctl completion_scripts
  completion/muonctl.bash completion/muonctl.fish completion/muonctl.zsh)
target_precompile_headers(muonctl PRIVATE
  <filesystem> <fmt/ranges.h> <google/protobuf/struct.pb.h> <grpcpp/client_context.h> <nlohmann/json.hpp>)
target_link_libraries(muonctl PRIVATE muond_common CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS muonctl)
install(FILES completion/muonctl.bash RENAME muonctl
  DESTINATION "${CMAKE_INSTALL_DATADIR}/bash-completion/completions")
install(FILES completion/muonctl.fish DESTINATION "${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d")
install(FILES completion/muonctl.zsh RENAME _muonctl
  DESTINATION "${CMAKE_INSTALL_DATADIR}/zsh/site-functions")
