find_package(CLI11 CONFIG REQUIRED GLOBAL)

add_executable(muonctl
  commands.cpp connection.cpp incoming_folder.cpp main.cpp progress_bar.cpp reports.cpp text.cpp)
target_link_libraries(muonctl PRIVATE muond_common CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS muonctl)
