find_package(OpenSSL REQUIRED GLOBAL)

add_library(muond_common STATIC
  channel.cpp checkpoint_folder.cpp daemon_home.cpp doorbell.cpp experiment.cpp failure.cpp json.cpp
  keys.cpp memory_advice.cpp metrics_file.cpp metrics_writer.cpp secrets.cpp series_file.cpp
  set_aside.cpp spawn.cpp text_file.cpp)
target_compile_definitions(muond_common PUBLIC MUOND_VERSION="${PROJECT_VERSION}")
target_link_libraries(muond_common
  PUBLIC muond_base muond_families muond_presets muond_services Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto)
