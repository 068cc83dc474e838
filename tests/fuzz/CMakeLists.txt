# libFuzzer targets for the parsers. tests/fuzz/run builds and runs them.
add_executable(fuzz_onnx fuzz_onnx.c)
add_executable(fuzz_npy fuzz_npy.c ${PROJECT_SOURCE_DIR}/cli/npy.c)
target_include_directories(fuzz_npy PRIVATE ${PROJECT_SOURCE_DIR}/cli)
foreach(target fuzz_onnx fuzz_npy)
  target_link_libraries(${target} PRIVATE tremula_objects)
  target_link_options(${target} PRIVATE -fsanitize=fuzzer)
endforeach()
