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

# Writes the bytes of some files, as the initialiser of a char array.
function(tremula_embed header)
  set(digits "")
  foreach(source IN LISTS ARGN)
    file(READ ${source} part HEX)
    string(APPEND digits ${part})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  endforeach()
  string(REGEX REPLACE "(..)" "0x\\1," bytes ${digits})
  file(CONFIGURE OUTPUT ${generated}/${header} CONTENT "${bytes}0\n" @ONLY)
endfunction()

# Writes a C file that holds these text files, by their paths in the project, as trm_embedded.
function(tremula_embed_sources source list_name)
  set(data "")
  set(entries "")
  foreach(file IN LISTS ARGN)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${file})
    string(MAKE_C_IDENTIFIER "trm_file_${path}" name)
    string(APPEND data "EMBED(${name}, \"${file}\");\n")
    string(APPEND entries "    {\"${path}\", ${name}},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${generated}/${source} @ONLY CONTENT [[
#include "export/export.h"
#define EMBED(name, file) \
  __asm__(".pushsection .rodata\n" #name ":\n.incbin " #file "\n.byte 0\n.popsection"); \
  extern const char name[] __attribute__((visibility("hidden")))
@data@
const trm_embedded @list_name@[] = {
@entries@    {0}};
]])
  set_source_files_properties(${generated}/${source} PROPERTIES OBJECT_DEPENDS "${ARGN}")
endfunction()
