file(GLOB sources CONFIGURE_DEPENDS runtime/*.cc ops/*.cc)
add_library(ferrule_cpu MODULE ${sources})
target_link_libraries(ferrule_cpu PRIVATE ferrule_base)
# The pool's threads run this code until the process ends.
target_link_options(ferrule_cpu PRIVATE LINKER:-z,nodelete)
# The loops are vectorized and unrolled by hand, so more would only lengthen the build.
set(optimization $<$<NOT:$<CONFIG:Debug>>:-O2>)
if(FERRULE_SANITIZE)
  set(optimization -O1)
endif()
target_compile_options(ferrule_cpu PRIVATE ${optimization})
# One unit parses the standard headers once.
set_target_properties(ferrule_cpu PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS ferrule_cpu LIBRARY DESTINATION ferrule)

# Builds the loops for one instruction set. The other arguments are the flags that enable it.
function(add_instruction_set name)
  set(loops ferrule_cpu_${name})
  add_library(${loops} OBJECT simd/table.cc)
  target_link_libraries(${loops} PRIVATE ferrule_base)
  target_compile_definitions(${loops} PRIVATE FERRULE_ISA_${name} FERRULE_TABLE=k${name})
  # Lanes wrap round, as they do in the hardware.
  target_compile_options(${loops} PRIVATE ${optimization} -fwrapv ${ARGN})
  target_link_libraries(ferrule_cpu PRIVATE ${loops})
endfunction()

if(FERRULE_SANITIZE)
  # These checks would treble the build time. The loops load through memcpy, from plain arrays.
  set_source_files_properties(simd/table.cc PROPERTIES COMPILE_OPTIONS
    "-fno-sanitize=null,alignment,pointer-overflow,object-size;-fno-sanitize-address-use-after-scope")
endif()

add_instruction_set(Portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  # Generic tuning would split unaligned loads in older compilers.
  set(avx2 -mavx2 -mfma -mf16c -mbmi2 -mtune=haswell)
  add_instruction_set(Avx2 ${avx2})
  add_instruction_set(Avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
else()
  add_instruction_set(Neon)
endif()
