find_package(CLI11 CONFIG REQUIRED GLOBAL)

add_executable(muonctl
  commands.cpp compare.cpp connection.cpp incoming_folder.cpp main.cpp progress_bar.cpp reports.cpp
  requests.cpp sweep.cpp text.cpp)
target_precompile_headers(muonctl PRIVATE
  <filesystem> <fmt/ranges.h> <google/protobuf/struct.pb.h> <grpcpp/client_context.h> <nlohmann/json.hpp>)
target_link_libraries(muonctl PRIVATE muond_common CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS muonctl)
