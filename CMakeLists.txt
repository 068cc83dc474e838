cmake_minimum_required(VERSION 3.25)
project(tremula VERSION 0.1.0 LANGUAGES C)

option(TREMULA_PYTHON "Build the Python extension module" OFF)
option(TREMULA_CUDA "Build the CUDA library, if the toolkit and cuDNN are found" ON)
option(TREMULA_TESTS "Build the C tests" OFF)
option(TREMULA_FUZZ "Build the libFuzzer targets, with clang" OFF)
option(TREMULA_WERROR "Treat warnings as errors" OFF)
set(TREMULA_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE=1)
# Op tables leave their trailing fields out. Nothing but the error frame is read after a longjmp.
add_compile_options(-fopenmp-simd)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers
                    $<$<C_COMPILER_ID:GNU>:-Wno-clobbered> $<$<BOOL:${TREMULA_WERROR}>:-Werror>)
if(TREMULA_SANITIZE)
  add_compile_options(-fsanitize=${TREMULA_SANITIZE} -fno-sanitize-recover=all -g)
  add_link_options(-fsanitize=${TREMULA_SANITIZE})
endif()

find_package(Threads REQUIRED)
include(GNUInstallDirs)
include(cmake/generate.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/base/*.c src/runtime/*.c)
list(REMOVE_ITEM core_sources ${runtime_sources})
tremula_list_families(src/ops op_families.inc)

tremula_embed(report.inc src/runtime/report.html)
tremula_embed(prelude.inc src/base/bits.h src/backend/cpu/prelude.h src/base/elementary.h)
tremula_embed(cuda_prelude.inc src/base/bits.h src/backend/cuda/prelude.cuh)

# An exported library has the runtime for the CPU, without the interpreter and without profiles.
file(GLOB_RECURSE exported_files CONFIGURE_DEPENDS include/*.h src/base/*.[ch] src/runtime/*.[ch])
list(FILTER exported_files EXCLUDE REGEX "/src/runtime/(cuda/.*|cpu/loops.*|cpu/interpreter\\..|(profile|report|tape)\\.c)$")
tremula_embed_sources(runtime_sources.c trm_runtime_sources ${exported_files} ${PROJECT_SOURCE_DIR}/LICENSE
                      ${PROJECT_SOURCE_DIR}/cmake/instruction_sets.cmake ${PROJECT_SOURCE_DIR}/cmake/standalone.cmake)
list(APPEND core_sources ${generated}/runtime_sources.c)
list(FILTER runtime_sources EXCLUDE REGEX "/unprofiled\\.c$")
include(cmake/instruction_sets.cmake)
if(TREMULA_SANITIZE)
  # With checks in them, the unrolled tiles would take minutes to optimise fully.
  tremula_options("/cpu/tiles/[^/]*$" -O1 -g1)
endif()

# The runtime, with src/base, links without the compiler.
add_library(tremula_runtime OBJECT ${runtime_sources})
target_include_directories(tremula_runtime PUBLIC include src ${generated})
target_compile_definitions(tremula_runtime PUBLIC TRM_VERSION="${PROJECT_VERSION}")
target_link_libraries(tremula_runtime PUBLIC m Threads::Threads ${CMAKE_DL_LIBS})

add_library(tremula_objects OBJECT ${core_sources})
target_link_libraries(tremula_objects PUBLIC tremula_runtime INTERFACE $<TARGET_OBJECTS:tremula_runtime>)

add_library(tremula SHARED)
target_link_libraries(tremula PRIVATE tremula_objects)
# It loads libtremula_cuda from beside itself.
set_target_properties(tremula PROPERTIES BUILD_RPATH $ORIGIN INSTALL_RPATH $ORIGIN)
target_include_directories(tremula INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

include(cmake/install.cmake)
add_subdirectory(cli)
if(TREMULA_CUDA)
  add_subdirectory(cuda)
endif()
if(TREMULA_PYTHON)
  add_subdirectory(python/tremula/binding)
endif()
if(TREMULA_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
if(TREMULA_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
