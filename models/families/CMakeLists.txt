# A new file here is a new family: families.inc lists the files' names for family.h.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
set(names ${sources})
list(REMOVE_ITEM names family.cpp)
list(TRANSFORM names REPLACE "(.*)\\.cpp" "MUOND_FAMILY(\\1)\n")
list(JOIN names "" names)
file(CONFIGURE OUTPUT families.inc CONTENT "@names@" @ONLY)

add_library(muond_families STATIC ${sources})
target_include_directories(muond_families PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
