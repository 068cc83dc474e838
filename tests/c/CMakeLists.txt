# Each test_NAME.c is a program, linked to the library's objects so that it can reach inside.
file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tremula_objects)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# It fails to link if the runtime needs the compiler.
add_library(runtime_alone SHARED)
target_link_libraries(runtime_alone PRIVATE tremula_runtime)
target_link_options(runtime_alone PRIVATE -Wl,--no-undefined)
