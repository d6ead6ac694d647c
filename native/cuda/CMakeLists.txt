# Links no CUDA library: the driver's functions arrive at run time.
add_library(ferrule_cuda SHARED driver.cc exports.cc launcher.cc program.cc)
target_link_libraries(ferrule_cuda PRIVATE ferrule_base)
# Errors name their source file, which should not carry the folder of the build.
target_compile_options(ferrule_cuda PRIVATE "-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=")
install(TARGETS ferrule_cuda LIBRARY DESTINATION ferrule)
