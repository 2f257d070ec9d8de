# What `cmake --install`, CPack and pip put where.
if(SKBUILD_SCRIPTS_DIR) # So that pip puts the program on the environment's PATH.
  install(TARGETS lockstep DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT program)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The program finds its CUDA module beside itself, so both have a folder of their own, and bin/ has a link.
set(private_dir lib/lockstep)
install(TARGETS lockstep EXPORT lockstep DESTINATION ${private_dir} COMPONENT program)
if(TARGET lockstep_cuda)
  set_target_properties(lockstep_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS lockstep_cuda DESTINATION ${private_dir} COMPONENT program)
endif()
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/link)
file(CREATE_LINK ../${private_dir}/lockstep ${PROJECT_BINARY_DIR}/link/lockstep SYMBOLIC)
install(DIRECTORY ${PROJECT_BINARY_DIR}/link/ DESTINATION bin COMPONENT program)
install(FILES README.md DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT program)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT program PATTERN __pycache__ EXCLUDE)
install(DIRECTORY fixtures/demo DESTINATION ${CMAKE_INSTALL_DOCDIR}/fixtures COMPONENT program)

foreach(name common reference oracles)
  set_target_properties(lockstep_${name} PROPERTIES EXPORT_NAME ${name})
  install(TARGETS lockstep_${name} EXPORT lockstep DESTINATION ${private_dir} COMPONENT library
          INCLUDES DESTINATION include/lockstep)
  install(DIRECTORY ${name} DESTINATION include/lockstep COMPONENT library FILES_MATCHING PATTERN *.h)
endforeach()
# Eigen lays out its data by the instruction set, so a program that also uses Eigen must share ours.
target_compile_options(lockstep_common INTERFACE
                       $<INSTALL_INTERFACE:$<$<COMPILE_LANGUAGE:CXX>:-march=${LOCKSTEP_ARCH}>>)
target_compile_features(lockstep_common INTERFACE cxx_std_20)

set(config_dir lib/cmake/lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstep-targets.cmake DESTINATION ${config_dir} COMPONENT library)
write_basic_package_version_file(lockstep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/lockstep-config.cmake ${PROJECT_BINARY_DIR}/lockstep-config-version.cmake
        DESTINATION ${config_dir} COMPONENT library)

# A build that is tuned to this machine may not run on another, so it offers no package.
if(LOCKSTEP_ARCH STREQUAL "native")
  return()
endif()
set(CPACK_GENERATOR TGZ DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The lockstep authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Checks that a distributed training step computes what the maths says")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libboost-dev, libeigen3-dev, libfmt-dev, libjsoncpp-dev, libpugixml-dev")
include(CPack)
