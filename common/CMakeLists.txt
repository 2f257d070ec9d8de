find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
lockstep_component(common PUBLIC fmt::fmt JsonCpp::JsonCpp)
target_include_directories(lockstep_common SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(checkpoint/checksum.cpp PROPERTIES
                            COMPILE_DEFINITIONS XXH_INLINE_ALL COMPILE_OPTIONS "${GCC_105593_OPTIONS}")
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
