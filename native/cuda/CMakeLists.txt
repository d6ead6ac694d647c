# Links no CUDA library: the driver's functions arrive at run time.
add_library(ferrule_cuda SHARED driver.cc exports.cc launcher.cc program.cc)
target_link_libraries(ferrule_cuda PRIVATE ferrule_base)
install(TARGETS ferrule_cuda LIBRARY DESTINATION ferrule)
