# Makes the current folder the library lockstep_<name>. Its headers are reachable as "<name>/..." only from
# targets that link it, so an include against the architecture fails to compile.
function(lockstep_component name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.h)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$|/engine/cuda/[^/]+$") # These are targets of their own.
  add_library(lockstep_${name} STATIC ${sources})
  set_target_properties(lockstep_${name} PROPERTIES LINKER_LANGUAGE CXX)
  set(include_root ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${include_root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/${name} SYMBOLIC)
  target_include_directories(lockstep_${name} PUBLIC $<BUILD_INTERFACE:${include_root}>)
  target_link_libraries(lockstep_${name} ${ARGN})
endfunction()
