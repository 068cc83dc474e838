# Headers that the build writes.
set(generated ${PROJECT_BINARY_DIR}/generated)

# Writes TRM_FAMILY(name) for each name.c in a folder.
function(tremula_list_families folder header)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  set(lines "")
  foreach(source IN LISTS sources)
    get_filename_component(name ${source} NAME_WE)
    string(APPEND lines "TRM_FAMILY(${name})\n")
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/${header} CONTENT "${lines}" @ONLY)
endfunction()
