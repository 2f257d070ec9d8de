find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC lockstep_common GTest::gmock GTest::gtest_main)
set_source_files_properties(support/files.cpp support/process.cpp PROPERTIES COMPILE_DEFINITIONS
  "DATA_DIR=\"${LOCKSTEP_DATA_DIR}\";SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\";BINARY=\"${PROJECT_BINARY_DIR}/lockstep\"")

# One executable, <folder>_tests, for each folder of tests.
function(lockstep_tests folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${folder}_tests ${sources})
  # Test bodies gain nothing from the optimiser, and GoogleTest's macros compile slowly under it.
  target_compile_options(${folder}_tests PRIVATE -O1)
  target_link_libraries(${folder}_tests PRIVATE test_support ${ARGN})
  gtest_discover_tests(${folder}_tests TEST_PREFIX ${folder}. DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 600)
endfunction()

lockstep_tests(common)
lockstep_tests(reference lockstep_reference)
lockstep_tests(naming)
find_package(pugixml REQUIRED)
lockstep_tests(oracles lockstep_oracles lockstep_reference pugixml::pugixml)
lockstep_tests(engine lockstep_engine)
lockstep_tests(properties lockstep_properties)
lockstep_tests(cli)
if(TARGET cli_tests)
  add_dependencies(cli_tests lockstep)
endif()

lockstep_tests(conformance lockstep_engine)
# Beside the CUDA module, which is where a program looks for it.
set_target_properties(conformance_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

lockstep_tests(cuda lockstep_engine)
target_sources(cuda_tests PRIVATE ${PROJECT_SOURCE_DIR}/engine/cuda/layouts.cpp)
add_dependencies(cuda_tests lockstep)
if(TARGET lockstep_cuda)
  add_subdirectory(emulator)
endif()
if(TARGET lockstep_cudnn)
  lockstep_tests(cudnn lockstep_engine lockstep_cudnn)
  target_sources(cudnn_tests PRIVATE ${PROJECT_SOURCE_DIR}/engine/cuda/layouts.cpp)
  add_library(mock_driver SHARED cudnn/driver/driver.cpp)
  set_target_properties(mock_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY mock-driver)
  target_compile_definitions(cudnn_tests PRIVATE MOCK_DRIVER="$<TARGET_FILE:mock_driver>")
  add_dependencies(cudnn_tests mock_driver)
endif()
