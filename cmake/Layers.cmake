# cmake -DROOT=CHECKOUT -P Layers.cmake
# Fails if a file includes from a folder that its own does not list here. A file belongs to the last
# entry whose folder holds it, and may always include from that folder. "muond" is core/include/muond,
# and "muond/v1" the generated protos.
cmake_policy(VERSION 3.25)
set(kernels "muond core/base core/ops core/variants core/kernels")
set(core "${kernels} core/comm core/sharding core/optim core/state core")
set(service "muond muond/v1 core/base common")
set(runs "server/runs/store server/runs/scheduling server/runs/intake server/runs/tools server/runs/backup")
set(launch "server/schema server/job server/launch server/slurm")
set(layers
  "core: ${core}"
  "core/include: muond"
  "core/base:"
  "core/ops:"
  "core/variants: muond core/ops"
  "core/kernels: ${kernels}"
  "core/comm: ${kernels}"
  "core/sharding: ${kernels} core/comm"
  "core/optim: ${kernels} core/comm core/sharding"
  "core/state: ${kernels} core/comm core/sharding core/optim"
  "python/native: ${core}"
  "models: ${core} models/data models/families models/decoder"
  "models/families:"
  "models/data: ${core}"
  "models/decoder: ${core} models/data models/families models"
  "models/python: ${core} models/data models"
  "common: ${service} core/optim models/families"
  "worker: ${core} ${service} muond/tensorboard models models/data models/families models/decoder models/python"
  "client: ${service}"
  "server: ${service} grpc/health/v1 server/schema server/launch server/slurm ${runs} server/rpc server/http"
  "server/schema: ${service} core/optim"
  "server/job: ${service} core/optim models/families server/schema"
  "server/launch: ${service} server/job"
  "server/slurm: ${service} server/launch"
  "server/runs/store: ${service} ${launch}"
  "server/runs/scheduling: ${service} ${launch} server/runs/store"
  "server/runs/intake: ${service} ${launch} ${runs}"
  "server/runs/tools: ${service} ${launch} ${runs}"
  "server/runs/backup: ${service} ${launch} ${runs}"
  "server/rpc: ${service} server/job server/launch ${runs}"
  "server/http: ${service} server/schema server/launch ${runs} server/rpc")

# Sets `layer` and `allowed` for a path.
function(find_layer path)
  cmake_path(GET path PARENT_PATH layer)
  foreach(entry IN LISTS layers)
    string(REGEX MATCH "^([^:]*): ?(.*)" entry "${entry}")
    string(FIND "${path}" "${CMAKE_MATCH_1}/" place)
    if(place EQUAL 0)
      set(layer "${CMAKE_MATCH_1}")
      string(REPLACE " " ";" allowed "${CMAKE_MATCH_2}")
    endif()
  endforeach()
  set(layer "${layer}" PARENT_SCOPE)
  set(allowed ${allowed} "${layer}" PARENT_SCOPE)
endfunction()

foreach(top client common core models python/native server worker)
  file(GLOB_RECURSE files RELATIVE "${ROOT}" "${ROOT}/${top}/*.h" "${ROOT}/${top}/*.cpp" "${ROOT}/${top}/*.cu")
  foreach(file IN LISTS files)
    unset(allowed)
    find_layer("${file}")
    set(own "${layer}")
    set(own_allowed ${allowed})
    file(STRINGS "${ROOT}/${file}" includes REGEX "^#include \".*/")
    list(TRANSFORM includes REPLACE "^#include \"(.*)\".*" "\\1")
    foreach(included IN LISTS includes)
      find_layer("${included}")
      if(NOT layer IN_LIST own_allowed)
        message(SEND_ERROR "${file} includes ${included}, but ${own} may not use ${layer}")
      endif()
    endforeach()
  endforeach()
endforeach()
