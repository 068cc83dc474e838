# libFuzzer targets for the parsers. tests/fuzz/run builds and runs them.
# Each has only the layers that it reaches, since instrumented code is slow to compile.
function(add_fuzzer target layers)
  set(sources ${core_sources} ${runtime_sources})
  list(FILTER sources INCLUDE REGEX "/src/(${layers})/")
  add_executable(${target} ${target}.c ${sources} ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cli
                             $<TARGET_PROPERTY:tremula_objects,INCLUDE_DIRECTORIES>)
  target_compile_definitions(${target} PRIVATE
                             $<TARGET_PROPERTY:tremula_objects,COMPILE_DEFINITIONS>)
  target_compile_options(${target} PRIVATE -O1 -fsanitize=fuzzer)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(${target} PRIVATE m Threads::Threads)
endfunction()

add_fuzzer(fuzz_npy base ${PROJECT_SOURCE_DIR}/cli/npy.c)
add_fuzzer(fuzz_onnx "base|ir|ops|onnx|runtime/routines" ${PROJECT_SOURCE_DIR}/src/api/graph.c
           ${PROJECT_SOURCE_DIR}/src/api/query.c)
add_fuzzer(fuzz_weights base ${PROJECT_SOURCE_DIR}/src/runtime/standalone/weights_file.c)
