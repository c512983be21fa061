cmake_minimum_required(VERSION 3.16)
project(squares CXX)

find_package(Kokkos REQUIRED)
find_package(MPI REQUIRED)

add_executable(squares squares.cpp)
target_link_libraries(squares Kokkos::kokkos MPI::MPI_CXX)
