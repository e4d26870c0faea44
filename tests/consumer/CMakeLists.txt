cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

find_package(muond 0.1 REQUIRED)
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE muond::optimizer)

find_package(muond 0.1 REQUIRED COMPONENTS mpi)
add_executable(ranks ranks.cpp)
target_link_libraries(ranks PRIVATE muond::mpi)
