file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(tremula_command ${sources})
set_target_properties(tremula_command PROPERTIES OUTPUT_NAME tremula)
target_link_libraries(tremula_command PRIVATE tremula m)
