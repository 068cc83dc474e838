find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sysconfig; print(sysconfig.get_path('include'))"
                OUTPUT_VARIABLE python_headers OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS ${python_headers}/Python.h)
  message(FATAL_ERROR "Python.h is not in ${python_headers}: install Python's development headers")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
tremula_list_families(${CMAKE_CURRENT_SOURCE_DIR} binding_parts.inc)

add_library(_core MODULE ${sources})
set_target_properties(_core PROPERTIES PREFIX "" SUFFIX .abi3.so)
target_compile_definitions(_core PRIVATE Py_LIMITED_API=0x030B0000)
target_compile_options(_core PRIVATE -Wno-unused-parameter)
target_include_directories(_core SYSTEM PRIVATE ${python_headers})
target_include_directories(_core PRIVATE ${generated})
target_link_libraries(_core PRIVATE tremula)
