cmake_minimum_required(VERSION 3.18...4.1)
project(relive LANGUAGES CXX)

option(RELIVE_WERROR "Treat compiler warnings as errors" OFF)
set(RELIVE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/native/*.cpp)
nanobind_add_module(_kernel NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_kernel SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})
target_link_libraries(_kernel PRIVATE Threads::Threads)

# Fused multiply-adds would make returns and draws differ between processors.
target_compile_options(_kernel PRIVATE -ffp-contract=off -Wall -Wextra -Wconversion -Wshadow)
if(RELIVE_WERROR)
  target_compile_options(_kernel PRIVATE -Werror)
endif()
if(RELIVE_SANITIZE)
  target_compile_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE} -fno-sanitize-recover=all
                                         -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  target_link_options(_kernel PRIVATE -fsanitize=${RELIVE_SANITIZE})
endif()

install(TARGETS _kernel LIBRARY DESTINATION relive)
