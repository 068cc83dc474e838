#include "ir/op_def.h"

#include <string.h>

#define TRM_FAMILY(name) extern const trm_op_def trm_##name##_ops[];
#include "op_families.inc"
#undef TRM_FAMILY

static const trm_op_def *const families[] = {
#define TRM_FAMILY(name) trm_##name##_ops,
#include "op_families.inc"
#undef TRM_FAMILY
};

const trm_op_def *trm_op_def_find(const char *name) {
  for (int i = 0; i < TRM_COUNT(families); i++)
    for (const trm_op_def *def = families[i]; def->name; def++)
      if (def->name[0] == name[0] && !strcmp(def->name, name)) return def;
  return NULL;
}

const char *trm_op_type_name(int index) {
  for (int i = 0; i < TRM_COUNT(families); i++)
    for (const trm_op_def *def = families[i]; def->name; def++)
      if (index-- == 0) return def->name;
  return NULL;
}
