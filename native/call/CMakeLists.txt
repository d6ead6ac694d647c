find_python_package(numpy NUMPY_DIR)
find_python_package(jaxlib JAXLIB_DIR)

Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  check.cc dlpack_capsules.cc eager.cc bridge.cc invoke.cc module.cc numpy_arrays.cc plan.cc python.cc
  torch_storage.cc xla.cc)
target_include_directories(_native SYSTEM PRIVATE
  "${NUMPY_DIR}/_core/include" "${JAXLIB_DIR}/include")
target_link_libraries(_native PRIVATE ferrule_base ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION ferrule)
