# Installs the library, the headers, the examples, the CMake package and podlink.pc. The last two
# find the rest by relative paths, so the prefix may move.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(PROGRAMS "${library_dir}/${library_name}" "${library_dir}/${soname}"
                 "${library_dir}/libpodlink.so" TYPE LIB)
foreach(directory IN LISTS include_dirs)
  install(DIRECTORY "${directory}/podlink" TYPE INCLUDE FILES_MATCHING REGEX "\\.h(pp)?$")
endforeach()

set(examples_dir "${CMAKE_INSTALL_DATADIR}/podlink/examples")
foreach(binding c cpp ctypes flowfunc)
  install(DIRECTORY bindings/${binding}/examples/ DESTINATION "${examples_dir}/${binding}"
          PATTERN __pycache__ EXCLUDE)
endforeach()
install(FILES build/examples.cmake DESTINATION "${examples_dir}" RENAME CMakeLists.txt)

set(generated "${PROJECT_BINARY_DIR}/generated")
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/podlink")
configure_package_config_file(
  build/podlinkConfig.cmake.in "${generated}/podlinkConfig.cmake"
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_LIBDIR CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file("${generated}/podlinkConfigVersion.cmake"
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${generated}/podlinkConfig.cmake" "${generated}/podlinkConfigVersion.cmake"
              build/podlinkTarget.cmake DESTINATION "${package_dir}")

file(RELATIVE_PATH pc_to_prefix "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_PREFIX}")
string(REGEX REPLACE "/$" "" pc_to_prefix "${pc_to_prefix}")
file(RELATIVE_PATH prefix_to_lib "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_LIBDIR}")
file(RELATIVE_PATH prefix_to_include "${CMAKE_INSTALL_PREFIX}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(build/podlink.pc.in "${generated}/podlink.pc" @ONLY)
install(FILES "${generated}/podlink.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
