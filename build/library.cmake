# The target podlink_library, which runs library.sh with CMake's C compiler.

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "podlink: only Linux is supported, not ${CMAKE_SYSTEM_NAME}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(goarch amd64)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(goarch arm64)
else()
  message(FATAL_ERROR "podlink: only x86_64 and aarch64 are supported, but "
                      "CMAKE_SYSTEM_PROCESSOR is '${CMAKE_SYSTEM_PROCESSOR}'")
endif()

find_program(PODLINK_GO NAMES $ENV{GO} go PATHS /usr/local/go/bin NO_CMAKE_FIND_ROOT_PATH
             DOC "The go command that builds podlink")
execute_process(COMMAND "${PODLINK_GO}" version RESULT_VARIABLE go_failed OUTPUT_QUIET ERROR_QUIET)
if(go_failed)
  message(FATAL_ERROR "podlink: building needs Go 1.26 or later, but it was not found. Install it "
                      "from https://go.dev/dl/, or name it with -DPODLINK_GO=/path/to/go.")
endif()

# Go splits CC into words, and knows quotes.
set(compiler "${CMAKE_C_COMPILER}${CMAKE_C_COMPILER_ARG1}")
if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILER_ID MATCHES "Clang")
  string(APPEND compiler " --target=${CMAKE_C_COMPILER_TARGET}")
endif()
if(CMAKE_SYSROOT)
  string(APPEND compiler " '--sysroot=${CMAKE_SYSROOT}'")
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS capi/* engine/*.go engine/*.s hccl/*.go include/*.h)
list(FILTER sources EXCLUDE REGEX "_test\\.go$")

# A go.work above a vendored copy belongs to the other project.
add_custom_command(
  OUTPUT "${library_dir}/${library_name}"
  COMMAND "${CMAKE_COMMAND}" -E env "GO=${PODLINK_GO}" "CC=${compiler}" GOOS=linux GOARCH=${goarch}
          GOWORK=off sh "${PROJECT_SOURCE_DIR}/build/library.sh" "${library_dir}/${library_name}"
  COMMAND "${CMAKE_COMMAND}" -E create_symlink ${library_name} "${library_dir}/${soname}"
  COMMAND "${CMAKE_COMMAND}" -E create_symlink ${soname} "${library_dir}/libpodlink.so"
  DEPENDS ${sources} go.mod go.sum build/library.sh build/exports.sh build/runtime.sh
  COMMENT "Building ${library_name} with Go"
  VERBATIM)
add_custom_target(podlink_library ALL DEPENDS "${library_dir}/${library_name}")
