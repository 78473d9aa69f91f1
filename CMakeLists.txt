# Builds libpodlink.so with Go, and offers it and the C and C++ headers as podlink::podlink.
# docs/cpp.md shows the ways to use it.
cmake_minimum_required(VERSION 3.22)

if(CMAKE_CURRENT_BINARY_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  message(FATAL_ERROR "podlink: building here would replace the Makefile. Remove CMakeCache.txt "
                      "and CMakeFiles, and run: cmake -B out/cmake")
elseif(CMAKE_CURRENT_BINARY_DIR STREQUAL "${CMAKE_CURRENT_SOURCE_DIR}/build")
  message(WARNING "podlink: build/ holds sources, so do not delete it. Prefer: cmake -B out/cmake")
endif()

file(STRINGS include/podlink/core.h version_line REGEX "^#define PODLINK_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/podlink/core.h)
project(podlink VERSION ${version} LANGUAGES C
        DESCRIPTION "Links the processes of an ML job and moves tensors between them")

set(include_dirs include bindings/cpp/include bindings/flowfunc/include)
list(TRANSFORM include_dirs PREPEND "${PROJECT_SOURCE_DIR}/")
set(library_dir "${PROJECT_BINARY_DIR}/lib")
# build/library.sh writes the same SONAME into the library.
set(soname libpodlink.so.0)
set(library_name libpodlink.so.${PROJECT_VERSION})

include(build/library.cmake)
include(build/podlinkTarget.cmake)
podlink_add_target("${library_dir}/${library_name}" ${soname} "${include_dirs}" GLOBAL)
add_dependencies(podlink::podlink podlink_library)
include(build/install.cmake)
