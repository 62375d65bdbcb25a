nanobind_add_module(_nethack STABLE_ABI NOMINSIZE module.cpp)
install(TARGETS _nethack DESTINATION elasticrl)
