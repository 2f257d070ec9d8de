# find_package(lockstep) gives the program as lockstep::lockstep, the libraries lockstep::common,
# lockstep::reference and lockstep::oracles, and the two functions below.
include(CMakeFindDependencyMacro)
find_dependency(Boost)
find_dependency(Eigen3 3.4 NO_MODULE)
find_dependency(fmt)
find_dependency(OpenMP)
find_dependency(pugixml)
if(NOT TARGET JsonCpp::JsonCpp) # Its own package file cannot be read twice.
  find_dependency(jsoncpp)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/lockstep-targets.cmake)

# lockstep_add_check(name COMMAND program [argument...] [OPTIONS option...])
#
# A test that runs the command, with a new folder as its last argument, and has `lockstep check` judge the trace
# that it writes there. Only `pass` passes.
function(lockstep_add_check name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;OPTIONS")
  set(trace ${CMAKE_CURRENT_BINARY_DIR}/${name}.trace)
  add_test(NAME ${name}.clear COMMAND ${CMAKE_COMMAND} -E rm -rf ${trace})
  add_test(NAME ${name}.record COMMAND ${arg_COMMAND} ${trace})
  add_test(NAME ${name} COMMAND lockstep::lockstep check ${trace} ${arg_OPTIONS})
  set_tests_properties(${name}.clear PROPERTIES FIXTURES_SETUP ${name}.cleared)
  set_tests_properties(${name}.record PROPERTIES FIXTURES_REQUIRED ${name}.cleared FIXTURES_SETUP ${name}.recorded)
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED ${name}.recorded)
endfunction()

# lockstep_add_test(name argument...)
#
# A test that runs `lockstep argument...`, such as verify, lint or fuzz --subject-cmd.
function(lockstep_add_test name)
  add_test(NAME ${name} COMMAND lockstep::lockstep ${ARGN})
endfunction()
