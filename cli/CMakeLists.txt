find_package(CLI11 REQUIRED)
find_package(pugixml REQUIRED)
lockstep_component(cli PUBLIC lockstep_properties CLI11::CLI11 PRIVATE OpenMP::OpenMP_CXX pugixml::pugixml)
# Commands only parse and print, and CLI11 compiles slowly under the optimiser.
add_compile_options(-O1)
target_compile_options(lockstep_cli PRIVATE -O1)

add_executable(lockstep main.cpp)
target_link_libraries(lockstep PRIVATE lockstep_cli)
set_target_properties(lockstep PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
