# Debian's protobuf has no package file of its own, so CMake's module is the second choice.
set(CMAKE_FIND_PACKAGE_PREFER_CONFIG ON)
find_package(Protobuf REQUIRED GLOBAL)
find_package(gRPC CONFIG REQUIRED GLOBAL)

function(muond_generate target)
  cmake_parse_arguments(ARG "" "FOLDER" "MESSAGES;SERVICES" ${ARGN})
  file(GLOB all_protos ${ARG_FOLDER}/*.proto)
  set(out "${CMAKE_CURRENT_BINARY_DIR}")
  foreach(name IN LISTS ARG_MESSAGES ARG_SERVICES)
    set(stem "${out}/${ARG_FOLDER}/${name}")
    if(ARG_SERVICES)
      set(files "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h")
      set(flags "--grpc_out=${out}" "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
    else()
      set(files "${stem}.pb.cc" "${stem}.pb.h")
      set(flags "--cpp_out=${out}")
    endif()
    add_custom_command(OUTPUT ${files} DEPENDS ${all_protos} VERBATIM
      COMMAND protobuf::protoc -I "${CMAKE_CURRENT_SOURCE_DIR}" ${flags} "${ARG_FOLDER}/${name}.proto")
    list(APPEND sources ${files})
  endforeach()
  add_library(${target} STATIC ${sources})
  target_include_directories(${target} SYSTEM PUBLIC "${out}")
  target_compile_options(${target} PRIVATE -w)
endfunction()

muond_generate(muond_messages FOLDER muond/v1
  MESSAGES key job config plan run explanation coordinator worker_link checkpoint stored_run
    backup helper)
target_link_libraries(muond_messages PUBLIC protobuf::libprotobuf)

muond_generate(muond_services FOLDER muond/v1 SERVICES coordinator worker_link)
target_link_libraries(muond_services PUBLIC muond_messages gRPC::grpc++)

muond_generate(muond_health FOLDER grpc/health/v1 MESSAGES health)
target_link_libraries(muond_health PUBLIC protobuf::libprotobuf)

muond_generate(muond_events FOLDER muond/tensorboard MESSAGES event)
target_link_libraries(muond_events PUBLIC protobuf::libprotobuf)

# Under the thread sanitizer, Abseil's header calls a function that its release build leaves out.
if(MUOND_SANITIZE STREQUAL "thread" AND absl_VERSION VERSION_GREATER_EQUAL 20240116)
  file(CONFIGURE OUTPUT abseil_mutex.cpp CONTENT
    "#include <absl/synchronization/mutex.h>\nvoid absl::Mutex::Dtor() {}\n")
  target_sources(muond_messages PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/abseil_mutex.cpp")
endif()
