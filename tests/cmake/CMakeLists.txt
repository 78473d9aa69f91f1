# A user's project. tests/python/test_cmake.py copies it out of the tree and builds it in each way.
cmake_minimum_required(VERSION 3.22)
project(user LANGUAGES C)

if(FETCH_URL)
  include(FetchContent)
  FetchContent_Declare(podlink GIT_REPOSITORY "${FETCH_URL}" GIT_TAG main SOURCE_DIR "${FETCH_TO}")
  FetchContent_MakeAvailable(podlink)
elseif(SUBDIRECTORY)
  add_subdirectory("${SUBDIRECTORY}" podlink EXCLUDE_FROM_ALL)
else()
  find_package(podlink ${WANTED_VERSION} REQUIRED)
endif()

add_executable(use_c use.c)
target_link_libraries(use_c PRIVATE podlink::podlink)

if(NOT C_ONLY)
  enable_language(CXX)
  set(CMAKE_CXX_STANDARD 14) # the target must raise it
  add_executable(use_cpp use.cc)
  target_link_libraries(use_cpp PRIVATE podlink::podlink)
endif()
