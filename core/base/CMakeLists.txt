# Errors, files and hashes, which need no LibTorch, so that the daemon and the client link them too.
# The installed optimizer uses only the headers error.h and stopwatch.h.
find_package(fmt REQUIRED GLOBAL)
find_package(nlohmann_json REQUIRED GLOBAL)
find_path(xxhash_INCLUDE_DIR xxhash.h REQUIRED)
find_library(xxhash_LIBRARY xxhash REQUIRED)

add_library(muond_base STATIC file.cpp file_digest.cpp glob.cpp hash.cpp)
target_include_directories(muond_base SYSTEM PRIVATE "${xxhash_INCLUDE_DIR}")
target_link_libraries(muond_base PUBLIC fmt::fmt PRIVATE "${xxhash_LIBRARY}")
