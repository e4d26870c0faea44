find_package(fmt REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)
find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

add_library(muond_common STATIC
  channel.cpp checkpoint_folder.cpp daemon_home.cpp ../core/base/file.cpp ../core/base/hash.cpp json.cpp metrics_file.cpp
  secrets.cpp series_file.cpp spawn.cpp text_file.cpp)
target_compile_definitions(muond_common PUBLIC MUOND_VERSION="${PROJECT_VERSION}")
target_link_libraries(muond_common
  PUBLIC muond_services fmt::fmt Threads::Threads
  PRIVATE nlohmann_json::nlohmann_json OpenSSL::Crypto PkgConfig::xxhash)
