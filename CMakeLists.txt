cmake_minimum_required(VERSION 3.26)
project(ferrule LANGUAGES CXX)

option(FERRULE_WERROR "Treat compiler warnings as errors" OFF)
set(FERRULE_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(Threads REQUIRED)

# Finds a package's folder without importing it: `import tvm_ffi` would load torch.
function(find_python_package name result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()
find_python_package(tvm_ffi TVM_FFI_DIR)

# What every native target shares. libtvm_ffi.so is found by its name at run time, after
# ferrule.core.native has loaded the installed package's copy.
add_library(ferrule_base INTERFACE)
target_include_directories(ferrule_base INTERFACE native/include)
target_include_directories(ferrule_base SYSTEM INTERFACE "${TVM_FFI_DIR}/include")
target_link_directories(ferrule_base INTERFACE "${TVM_FFI_DIR}/lib")
target_link_libraries(ferrule_base INTERFACE tvm_ffi Threads::Threads ${CMAKE_DL_LIBS})
target_compile_options(ferrule_base INTERFACE
  -Wall -Wextra -ffp-contract=off $<$<BOOL:${FERRULE_WERROR}>:-Werror>)
if(FERRULE_SANITIZE)
  target_compile_options(ferrule_base INTERFACE
    -fsanitize=${FERRULE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  target_link_options(ferrule_base INTERFACE -fsanitize=${FERRULE_SANITIZE})
endif()
set(CMAKE_SKIP_RPATH ON)

add_subdirectory(native/cuda)
add_subdirectory(native/sources)
add_subdirectory(native/call)
add_subdirectory(native/cpu)
