add_library(ferrule_sources MODULE adapt.cc dtype_mismatch.cc)
target_link_libraries(ferrule_sources PRIVATE ferrule_base)
install(TARGETS ferrule_sources LIBRARY DESTINATION ferrule)

# What kernel authors build against.
install(DIRECTORY ../include ../cmake DESTINATION ferrule)
