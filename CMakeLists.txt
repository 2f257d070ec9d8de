cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES CXX)

set(LOCKSTEP_ARCH "native" CACHE STRING "The -march value; x86-64-v3 runs on any AVX2 machine")
set(LOCKSTEP_DATA_DIR "" CACHE PATH "Outside data to test against: traces/, models/, corpus/, workloads/")
option(LOCKSTEP_TESTS "Build the tests" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -march=${LOCKSTEP_ARCH} -fno-math-errno
                    -fno-trapping-math)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()

find_package(fmt REQUIRED)
find_package(jsoncpp REQUIRED)
find_package(Eigen3 3.4 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12.3)
  # Its own AVX-512 headers trip these warnings (GCC bug 105593).
  set(GCC_105593_OPTIONS -Wno-uninitialized -Wno-maybe-uninitialized)
  target_compile_options(Eigen3::Eigen INTERFACE ${GCC_105593_OPTIONS})
endif()

include(cmake/component.cmake)
add_subdirectory(common)
add_subdirectory(reference)
add_subdirectory(engine)
add_subdirectory(oracles)
add_subdirectory(properties)
add_subdirectory(cli)
add_subdirectory(bench)
include(cmake/install.cmake)

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
