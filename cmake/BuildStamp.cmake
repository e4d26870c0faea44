# cmake -DROOT=CHECKOUT -DOUT=HEADER -P BuildStamp.cmake
# Names a build by its commit, and by a digest of the sources that compute. The digest also tells apart
# builds from an edited checkout, or from a copy without git.
cmake_policy(VERSION 3.25)
file(GLOB_RECURSE files "${ROOT}/core/*" "${ROOT}/models/*" "${ROOT}/worker/*")
set(digests "")
foreach(file IN LISTS files ITEMS "${ROOT}/CMakeLists.txt")
  file(SHA256 "${file}" digest)
  string(APPEND digests "${digest}")
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING "${digest}" 0 10 digest)

set(stamp "sources ${digest}")
if(EXISTS "${ROOT}/.git")
  execute_process(COMMAND git rev-parse --short=10 HEAD WORKING_DIRECTORY "${ROOT}"
    OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(commit)
  set(stamp "commit ${commit}, ${stamp}")
endif()
file(CONFIGURE OUTPUT "${OUT}" CONTENT "inline constexpr const char* kBuildStamp = \"@stamp@\";\n" @ONLY)
