# muond.torch's compiled half: the core's step once more, on the stable ABI. See aten/tensor.h.
list(TRANSFORM muond_step_sources PREPEND "${PROJECT_SOURCE_DIR}/core/" OUTPUT_VARIABLE step)
add_library(muond_torch MODULE ${step} "${PROJECT_SOURCE_DIR}/core/trainer_session.cpp"
  "${PROJECT_SOURCE_DIR}/core/sharding/trainer_rows.cpp"
  aten/operators.cpp aten/views.cpp python_ranks.cpp torch_library.cpp)
muond_compile_step(muond_torch)
target_link_libraries(muond_torch PRIVATE muond_presets LibTorch::stable ${CMAKE_DL_LIBS})
target_compile_options(muond_torch PRIVATE -fopenmp-simd)
target_precompile_headers(muond_torch PRIVATE aten/tensor.h <functional> <map>)
if(MUOND_CUDA)
  add_dependencies(muond_torch muond_cuda)
endif()

# These headers give the step aten/tensor.h. Any other of ATen's stops the build.
set(replaced ATen/core/Tensor.h ATen/Parallel.h ATen/record_function.h ATen/Version.h
  c10/core/Device.h c10/core/DeviceGuard.h c10/core/ScalarType.h
  c10/util/accumulate.h c10/util/strides.h c10/util/StringUtil.h)
foreach(name cat constant_pad_nd empty empty_like full linalg_eigvalsh stack tensor where zeros)
  list(APPEND replaced ATen/ops/${name}.h)
endforeach()
foreach(header IN LISTS replaced)
  file(CONFIGURE OUTPUT include/${header} CONTENT "#include \"python/native/aten/tensor.h\"\n")
endforeach()
target_include_directories(muond_torch BEFORE PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/include")

# The library exports nothing, since the process has ATen's own symbols of the same names.
set_target_properties(muond_torch PROPERTIES CXX_VISIBILITY_PRESET hidden)
file(CONFIGURE OUTPUT exports CONTENT "{ local: *; };\n")
target_link_options(muond_torch PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports"
  LINKER:--no-undefined LINKER:--allow-shlib-undefined)
install(TARGETS muond_torch LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")
