# libtremula_cuda. Nothing here is compiled by nvcc: kernels are built at run time, by NVRTC.
find_package(CUDAToolkit 13 QUIET)
if(CUDAToolkit_FOUND)
  # PyTorch brings NVIDIA's libraries as pip packages, with no unversioned names.
  find_package(Python QUIET COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(nvidia.__path__[0])"
                  OUTPUT_VARIABLE nvidia OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${nvidia}/cudnn/include ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 HINTS ${CUDNN_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR})
endif()
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(STATUS "CUDA 13 with cuDNN was not found, so there will be no 'cuda' device")
  return()
endif()

add_library(tremula_cuda_objects OBJECT driver.c context.c compile.c transfers.c products.c convolutions.c)
target_include_directories(tremula_cuda_objects PRIVATE ../include ../src)
target_include_directories(tremula_cuda_objects SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${CUDNN_INCLUDE_DIR})
target_compile_definitions(tremula_cuda_objects PRIVATE TRM_VERSION="${PROJECT_VERSION}")

add_library(tremula_cuda MODULE)
target_link_libraries(tremula_cuda PRIVATE tremula_cuda_objects CUDA::cudart CUDA::nvrtc CUDA::cublasLt ${CUDNN_LIBRARY})
# In a wheel, NVIDIA's pip packages come before the toolkit.
set_target_properties(tremula_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  INSTALL_RPATH "$ORIGIN/../../nvidia/cu13/lib;$ORIGIN/../../nvidia/cudnn/lib"
  INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS tremula_cuda DESTINATION ${CMAKE_INSTALL_LIBDIR})

# The same library on a simulated GPU, for tests/cuda.
if(TREMULA_TESTS)
  set(simulator ${PROJECT_SOURCE_DIR}/tests/cuda/simulator)
  file(GLOB sources CONFIGURE_DEPENDS ${simulator}/*.c)
  add_library(simulated_cuda MODULE ${sources})
  target_include_directories(simulated_cuda PRIVATE ../src)
  target_compile_definitions(simulated_cuda PRIVATE THREAD_HEADER="${simulator}/thread.hh")
  target_link_libraries(simulated_cuda PRIVATE tremula_cuda_objects CUDA::nvrtc ${CMAKE_DL_LIBS})
  target_link_options(simulated_cuda PRIVATE LINKER:--no-undefined)
  set_target_properties(simulated_cuda PROPERTIES
    OUTPUT_NAME tremula_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/simulated)
endif()
