cmake_minimum_required(VERSION 3.18...4.1)
project(relive LANGUAGES CXX)

option(RELIVE_WERROR "Treat compiler warnings as errors" OFF)
set(RELIVE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# An older compiler would fail with dozens of errors that don't name the cause.
foreach(least GNU:11 Clang:16 AppleClang:15 MSVC:19.30)
  string(REPLACE ":" ";" least ${least})
  list(GET least 0 name)
  list(GET least 1 version)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "${name}" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS version)
    message(FATAL_ERROR "relive needs ${name} ${version} or later, got ${CMAKE_CXX_COMPILER_VERSION}")
  endif()
endforeach()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/native/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/native/platform/")
# In a domain of its own, since its translation of exceptions would reach other extensions.
nanobind_add_module(_kernel NB_DOMAIN relive NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_kernel PRIVATE src/native)
target_include_directories(_kernel SYSTEM PRIVATE ${Python_NumPy_INCLUDE_DIRS})

# Reading the headers takes far longer than compiling, so the files are compiled in two large units.
# The names in their anonymous namespaces must therefore differ.
set_target_properties(_kernel PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP core)
file(GLOB binding src/native/binding/*.cpp)
set_source_files_properties(${binding} PROPERTIES UNITY_GROUP binding)
set_source_files_properties(src/native/binding/module.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(src/native/platform)  # the system's sources, and the compiler's flags

install(TARGETS _kernel LIBRARY DESTINATION relive)
