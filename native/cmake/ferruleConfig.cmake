# find_package(ferrule CONFIG REQUIRED) gives:
#
#   ferrule::kernel                       <ferrule/kernel.h> and TVM FFI's C API
#   ferrule_add_library(NAME SOURCE...)   libNAME.so, for ferrule.load
#
# Neither links a framework or Python. Set FERRULE_TVM_FFI_DIR to choose the tvm_ffi package folder.

if(TARGET ferrule::kernel)
  return()
endif()
get_filename_component(_ferrule_package "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

if(NOT FERRULE_TVM_FFI_DIR)
  if(EXISTS "${_ferrule_package}/../tvm_ffi")
    get_filename_component(FERRULE_TVM_FFI_DIR "${_ferrule_package}/../tvm_ffi" ABSOLUTE)
  else()
    find_package(Python REQUIRED COMPONENTS Interpreter)
    # Without importing it: `import tvm_ffi` would load torch.
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
      OUTPUT_VARIABLE FERRULE_TVM_FFI_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
endif()
if(NOT EXISTS "${FERRULE_TVM_FFI_DIR}/include/tvm/ffi/c_api.h")
  set(ferrule_FOUND FALSE)
  set(ferrule_NOT_FOUND_MESSAGE
      "The Python package apache-tvm-ffi was not found. Install it, or set FERRULE_TVM_FFI_DIR.")
  return()
endif()

add_library(ferrule::kernel INTERFACE IMPORTED)
target_compile_features(ferrule::kernel INTERFACE cxx_std_17)
target_include_directories(ferrule::kernel INTERFACE
  "${_ferrule_package}/include" "${FERRULE_TVM_FFI_DIR}/include")
# By name and with no run path: ferrule.load has already loaded the user's copy.
target_link_options(ferrule::kernel INTERFACE "-L${FERRULE_TVM_FFI_DIR}/lib")
target_link_libraries(ferrule::kernel INTERFACE tvm_ffi ${CMAKE_DL_LIBS})

function(ferrule_add_library name)
  add_library(${name} MODULE ${ARGN})
  target_link_libraries(${name} PRIVATE ferrule::kernel)
  target_link_options(${name} PRIVATE
    "LINKER:--version-script=${CMAKE_CURRENT_FUNCTION_LIST_DIR}/exports.map" "LINKER:-z,defs")
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-semantic-interposition>")
  set_target_properties(${name} PROPERTIES CUDA_STANDARD 17 VISIBILITY_INLINES_HIDDEN ON)
endfunction()
