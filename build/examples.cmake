# Builds podlink's examples against an installed copy. It is installed as their CMakeLists.txt.
#
#   cmake -S PREFIX/share/podlink/examples -B built -DCMAKE_PREFIX_PATH=PREFIX && cmake --build built
#
# Each program is named for its folder and its file, such as cpp_feed. The UDF needs CANN's headers:
# add -DFLOW_FUNC_INCLUDE=FOLDER, for the folder that holds flow_func.
cmake_minimum_required(VERSION 3.22)
project(podlink_examples LANGUAGES C CXX)
find_package(podlink REQUIRED)

file(GLOB sources RELATIVE "${PROJECT_SOURCE_DIR}" c/*.c cpp/*.cc flowfunc/link_handler.cc)
foreach(source IN LISTS sources)
  string(REGEX REPLACE "^(.*)/(.*)\\.cc?$" "\\1_\\2" program "${source}")
  add_executable(${program} ${source})
  target_link_libraries(${program} PRIVATE podlink::podlink)
endforeach()

set(FLOW_FUNC_INCLUDE "" CACHE PATH "The folder that holds CANN's flow_func")
set(FLOWFUNC_ABI 0 CACHE STRING "The _GLIBCXX_USE_CXX11_ABI of CANN's executor")
if(FLOW_FUNC_INCLUDE)
  add_library(podlink_udf MODULE flowfunc/datadist_udf.cc)
  target_include_directories(podlink_udf SYSTEM PRIVATE "${FLOW_FUNC_INCLUDE}")
  target_compile_definitions(podlink_udf PRIVATE _GLIBCXX_USE_CXX11_ABI=${FLOWFUNC_ABI})
  target_link_libraries(podlink_udf PRIVATE podlink::podlink)
  # The executor unloads UDFs, and the Go runtime cannot be unloaded.
  target_link_options(podlink_udf PRIVATE LINKER:-z,nodelete)
endif()
