find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
lockstep_component(common PUBLIC fmt::fmt JsonCpp::JsonCpp)
set_source_files_properties(checkpoint/checksum.cpp PROPERTIES INCLUDE_DIRECTORIES ${XXHASH_INCLUDE_DIR}
                            COMPILE_DEFINITIONS XXH_INLINE_ALL COMPILE_OPTIONS "${GCC_105593_OPTIONS}")
set_source_files_properties(version.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_VERSION="${PROJECT_VERSION}")
