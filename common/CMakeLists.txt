find_package(OpenSSL REQUIRED GLOBAL)

add_library(muond_common STATIC
  judging/diagnosis.cpp judging/goal.cpp judging/loss_rules.cpp judging/update_rules.cpp
  formats/data_position.cpp formats/checkpoint_folder.cpp formats/daemon_home.cpp formats/experiment.cpp formats/json.cpp
  formats/keys.cpp formats/metrics_file.cpp formats/metrics_writer.cpp formats/series_file.cpp
  formats/optimizer_keys.cpp formats/set_aside.cpp formats/text_file.cpp formats/upgrade.cpp
  formats/urls.cpp
  process/channel.cpp process/doorbell.cpp process/failure.cpp process/memory_advice.cpp
  process/python_command.cpp process/secrets.cpp process/spawn.cpp)
target_compile_definitions(muond_common PUBLIC MUOND_VERSION="${PROJECT_VERSION}")
target_link_libraries(muond_common
  PUBLIC muond_base muond_families muond_presets muond_services Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
