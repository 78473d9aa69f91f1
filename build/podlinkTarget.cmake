# Defines podlink::podlink, alike in the build tree and in the installed package. Further arguments
# go to add_library.
function(podlink_add_target library soname include_dirs)
  add_library(podlink::podlink SHARED IMPORTED ${ARGN})
  set_target_properties(podlink::podlink PROPERTIES
    IMPORTED_LOCATION "${library}"
    IMPORTED_SONAME "${soname}"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dirs}"
    INTERFACE_LINK_LIBRARIES -pthread
    INTERFACE_COMPILE_FEATURES cxx_std_17)
endfunction()
