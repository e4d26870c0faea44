# muond.torch's native half.
add_library(muond_torch MODULE python_ranks.cpp torch_library.cpp)
target_link_libraries(muond_torch PRIVATE muond_optimizer)
# It only converts arguments, and LibTorch's templates take twice as long to optimize as to compile.
target_compile_options(muond_torch PRIVATE -O0)
if(MUOND_CUDA)
  add_dependencies(muond_torch muond_cuda)
endif()

# The package reads this before it loads the library, which another PyTorch could crash.
find_file(MUOND_TORCH_VERSION_HEADER torch/headeronly/version.h
  PATHS "${LibTorch_INCLUDE_DIR}" NO_DEFAULT_PATH REQUIRED NO_CACHE)
file(STRINGS "${MUOND_TORCH_VERSION_HEADER}" version REGEX "define TORCH_VERSION_(MAJOR|MINOR|PATCH)")
list(TRANSFORM version REPLACE ".* " "")
list(JOIN version . version)
set(version_file "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libmuond_torch.version")
file(CONFIGURE OUTPUT "${version_file}" CONTENT "${version}\n")

install(TARGETS muond_torch LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(FILES "${version_file}" DESTINATION "${CMAKE_INSTALL_LIBDIR}")
