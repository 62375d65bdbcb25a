nanobind_add_module(_vtrace STABLE_ABI module.cpp)
install(TARGETS _vtrace DESTINATION elasticrl)

# cpu.cpp is compiled once for each instruction set; module.cpp chooses at run time.
function(add_vtrace_variant name)
  add_library(vtrace_${name} OBJECT cpu.cpp)
  set_target_properties(vtrace_${name} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(vtrace_${name} PRIVATE VARIANT=${name})
  target_compile_options(vtrace_${name} PRIVATE -O3 -ffp-contract=fast ${ARGN})
  target_link_libraries(_vtrace PRIVATE vtrace_${name})
endfunction()

add_vtrace_variant(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_vtrace_variant(avx2 -mavx2 -mfma)
  add_vtrace_variant(avx512 -mavx512f -mfma)
  target_compile_definitions(_vtrace PRIVATE HAS_X86_VARIANTS)
endif()
