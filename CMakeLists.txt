cmake_minimum_required(VERSION 3.18...3.30)
project(elasticrl LANGUAGES NONE)

install(DIRECTORY experiment_configs DESTINATION elasticrl)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: elasticrl will run on its plain torch twins, more slowly.")
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Each folder of csrc/ builds one extension module.
file(GLOB native_modules CONFIGURE_DEPENDS elasticrl/csrc/*/CMakeLists.txt)
foreach(module ${native_modules})
  get_filename_component(folder ${module} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
