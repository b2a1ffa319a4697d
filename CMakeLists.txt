cmake_minimum_required(VERSION 3.22)
project(shoal LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Shoal runs on Linux only")
endif()

option(SHOAL_PYTHON "Build the Python module and the TensorFlow ops" ON)
option(SHOAL_TESTS "Build the native tests" OFF)
set(SHOAL_SANITIZE "" CACHE STRING "Passed to -fsanitize=, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_compile_options(-Wall -Wextra)
if(SHOAL_SANITIZE)
  add_compile_options(-fsanitize=${SHOAL_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${SHOAL_SANITIZE})
endif()

add_subdirectory(csrc)
