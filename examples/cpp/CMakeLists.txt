# Gates another C++ engine with an installed lockstep.
cmake_minimum_required(VERSION 3.22)
project(gated_engine LANGUAGES CXX)

find_package(lockstep REQUIRED)
find_package(GTest REQUIRED)
enable_testing()

add_library(engine STATIC engine.cpp)
target_link_libraries(engine PUBLIC lockstep::common)

# In one process, with matchers.
add_executable(engine_test engine_test.cpp)
target_link_libraries(engine_test PRIVATE engine lockstep::oracles GTest::gmock GTest::gtest_main)
add_test(NAME matchers COMMAND engine_test)

# Through a trace, as a program under mpirun would.
add_executable(record record.cpp)
target_link_libraries(record PRIVATE engine)
lockstep_add_check(trace COMMAND record OPTIONS --require update)

lockstep_add_test(planted_bug repro muon-is-sgd-without-zero)
