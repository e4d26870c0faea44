# muond_embed(TARGET NAME FILE...) builds text files into TARGET. It writes NAME.inc, which holds one
# `{"file name", contents},` per file, for an initializer to include.
function(muond_embed target name)
  set(entries "")
  foreach(file IN LISTS ARGN)
    file(READ "${file}" contents)
    get_filename_component(base "${file}" NAME)
    string(APPEND entries "{\"${base}\", R\"embedded(${contents})embedded\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  endforeach()
  file(CONFIGURE OUTPUT "embedded/${name}.inc" CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/embedded")
endfunction()
