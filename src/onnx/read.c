/* From the wire format to the structs of model.h. The field numbers are those of onnx.proto. */
#include <string.h>

#include "onnx/model.h"

typedef struct {
  trm_arena *arena;
  int depth, fields;
  trm_onnx_model *model;
} reader;

static void count_field(reader *r) {
  TRM_REQUIRE(++r->fields <= TRM_ONNX_MAX_FIELDS, "the model is over the limit of %d fields",
              TRM_ONNX_MAX_FIELDS);
}

static bool next(reader *r, trm_bytes *message, trm_field *field) {
  if (message->size) count_field(r);
  return trm_wire_next(message, field);
}

static const char *read_string(reader *r, const trm_field *field) {
  trm_bytes text = trm_wire_bytes(field);
  return memcpy(TRM_NEW(r->arena, char, text.size + 1), text.at, text.size);
}

/* Names are C strings here, so two that differ only after a zero byte would be confused. */
static const char *read_name(reader *r, const trm_field *field) {
  const char *name = read_string(r, field);
  TRM_REQUIRE(strlen(name) == field->payload.size, "the name '%s...' holds a zero byte", name);
  return name;
}

static const char *read_domain(reader *r, const trm_field *field) {
  const char *domain = read_name(r, field);
  return strcmp(domain, "ai.onnx") != 0 ? domain : "";
}

static int read_small_int(const trm_field *field) {
  int64_t value = trm_wire_int(field);
  return (int)TRM_MAX(-1, TRM_MIN(value, INT32_MAX));
}

static void add_dim(trm_onnx_value *value, int64_t size, const char *name) {
  if (value->type.rank == TRM_MAX_RANK)
    trm_raise(TRM_UNSUPPORTED, "a tensor's rank is over the limit of %d", TRM_MAX_RANK);
  value->dim_names[value->type.rank] = name;
  value->type.dims[value->type.rank++] = size;
}

static trm_onnx_tensor read_tensor(reader *r, trm_bytes message) {
  enum { DIMS = 1, DATA_TYPE = 2, NAME = 8, DATA_LOCATION = 14 };
  trm_onnx_tensor tensor = {.value.name = "", .message = message};
  bool is_external = false;
  count_field(r);
  for (trm_field f; trm_wire_next(&message, &f);) {
    if (f.number == DATA_TYPE) tensor.value.type.dtype = (trm_dtype)read_small_int(&f);
    if (f.number == NAME) tensor.value.name = read_name(r, &f);
    if (f.number == DATA_LOCATION) is_external |= trm_wire_int(&f) != 0;
    if (f.number != DIMS) continue;
    for (trm_bytes dims = trm_wire_numbers(&f, TRM_WIRE_VARINT); dims.size;) {
      int64_t size = (int64_t)trm_wire_take(&dims, TRM_WIRE_VARINT);
      TRM_REQUIRE(size >= 0, "a stored tensor has a negative size");
      add_dim(&tensor.value, size, NULL);
    }
  }
  const char *location = is_external ? trm_onnx_external_entry(tensor.message, "location") : NULL;
  if (location) TRM_PUSH(r->arena, r->model->locations, trm_copy_string(r->arena, location));
  return tensor;
}

static void read_dimension(reader *r, trm_bytes message, trm_onnx_value *value) {
  enum { VALUE = 1, SYMBOL = 2 };
  int64_t size = -1;
  const char *name = "";
  for (trm_field f; next(r, &message, &f);) {
    if (f.number == VALUE) size = trm_wire_int(&f);
    if (f.number == SYMBOL) name = read_name(r, &f);
  }
  /* Some exporters write a question mark for each unknown size; these need not be equal. */
  bool is_symbol = size < 0 && *name && strcmp(name, "?") != 0;
  add_dim(value, TRM_MAX(size, -1), is_symbol ? name : NULL);
}

static void read_tensor_type(reader *r, trm_bytes message, trm_onnx_value *value) {
  enum { ELEMENT = 1, SHAPE = 2, SHAPE_DIM = 1 };
  for (trm_field f, dim; next(r, &message, &f);) {
    if (f.number == ELEMENT) value->type.dtype = (trm_dtype)read_small_int(&f);
    if (f.number != SHAPE) continue;
    value->type.rank = 0;
    for (trm_bytes shape = trm_wire_bytes(&f); next(r, &shape, &dim);)
      if (dim.number == SHAPE_DIM) read_dimension(r, trm_wire_bytes(&dim), value);
  }
}

static trm_onnx_declaration undeclared(const char *name) {
  return (trm_onnx_declaration){{.name = name, .type.rank = -1}, NULL};
}

/* The fields of TypeProto. */
enum { TENSOR = 1, SEQUENCE = 4, MAP = 5, SPARSE = 8, OPTIONAL = 9 };

static const char *read_type_name(reader *r, trm_bytes type, int depth) {
  static const char *const kinds[] = {[TENSOR] = "tensor",
                                      [SEQUENCE] = "seq",
                                      [MAP] = "map",
                                      [SPARSE] = "sparse_tensor",
                                      [OPTIONAL] = "optional"};
  for (trm_field kind, f; depth < TRM_ONNX_MAX_DEPTH && next(r, &type, &kind);) {
    if (kind.number >= TRM_COUNT(kinds) || !kinds[kind.number]) continue;
    const char *first = "", *second = NULL;
    bool holds_values = kind.number == SEQUENCE || kind.number == OPTIONAL;
    for (trm_bytes parts = trm_wire_bytes(&kind); next(r, &parts, &f);) {
      if (f.number == 1)
        first = holds_values ? read_type_name(r, trm_wire_bytes(&f), depth + 1)
                             : trm_onnx_dtype_name((trm_dtype)read_small_int(&f));
      if (f.number == 2 && kind.number == MAP)
        second = read_type_name(r, trm_wire_bytes(&f), depth + 1);
    }
    return trm_format(r->arena, "%s(%s%s%s)", kinds[kind.number], first, second ? "," : "",
                      second ? second : "");
  }
  return "";
}

static trm_onnx_declaration read_declaration(reader *r, trm_bytes message) {
  enum { NAME = 1, TYPE = 2 };
  trm_onnx_declaration declared = undeclared("");
  for (trm_field f, kind; next(r, &message, &f);) {
    if (f.number == NAME) declared.value.name = read_name(r, &f);
    if (f.number != TYPE) continue;
    declared.value.type_name = read_type_name(r, trm_wire_bytes(&f), 0);
    for (trm_bytes type = trm_wire_bytes(&f); next(r, &type, &kind);) {
      if (kind.number == TENSOR) read_tensor_type(r, trm_wire_bytes(&kind), &declared.value);
      if (kind.number == SEQUENCE) declared.refused = "a sequence";
      declared.is_sequence |= kind.number == SEQUENCE;
      declared.is_optional |= kind.number == OPTIONAL;
      if (kind.number == MAP) declared.refused = "a map";
      if (kind.number == SPARSE) declared.refused = "a sparse tensor";
      if (kind.number == OPTIONAL) declared.refused = "an optional value";
    }
  }
  return declared;
}

static trm_onnx_graph read_graph(reader *r, trm_bytes message);

typedef struct {
  TRM_VEC(int64_t) ints;
  TRM_VEC(double) floats;
  trm_names strings;
} attr_values;

static void read_numbers(reader *r, const trm_field *field, trm_wire_type type, attr_values *into) {
  for (trm_bytes list = trm_wire_numbers(field, type); list.size;) {
    count_field(r);
    uint64_t bits = trm_wire_take(&list, type);
    float number;
    memcpy(&number, &bits, sizeof number);
    if (type == TRM_WIRE_VARINT)
      TRM_PUSH(r->arena, into->ints, (int64_t)bits);
    else
      TRM_PUSH(r->arena, into->floats, number);
  }
}

/* A writer that follows proto3 leaves out a single value that is zero or empty. */
static trm_attr plain_attr(reader *r, const char *name, int64_t type, attr_values v) {
  enum { FLOAT = 1, INT = 2, STRING = 3 };
  if (type == FLOAT && !v.floats.count) TRM_PUSH(r->arena, v.floats, 0);
  if (type == INT && !v.ints.count) TRM_PUSH(r->arena, v.ints, 0);
  if (type == STRING && !v.strings.count) TRM_PUSH(r->arena, v.strings, "");
  if (v.floats.count)
    return (trm_attr){name, TRM_ATTR_FLOATS, v.floats.count, .floats = v.floats.at};
  if (v.strings.count)
    return (trm_attr){name, TRM_ATTR_STRINGS, v.strings.count, .strings = v.strings.at};
  return (trm_attr){name, TRM_ATTR_INTS, v.ints.count, .ints = v.ints.at};
}

static trm_onnx_attr read_attr(reader *r, trm_bytes message) {
  enum { NAME = 1, F, I, S, T, G, FLOATS, INTS, STRINGS, TENSORS, GRAPHS };
  enum { TYPE_PROTO = 14, TYPE_PROTOS, TYPE = 20, REFERENCE, SPARSE_TENSOR, SPARSE_TENSORS };
  trm_onnx_attr attr = {0};
  attr_values values = {0};
  const char *name = "";
  int64_t type = 0;
  for (trm_field f; next(r, &message, &f);) {
    switch (f.number) {
    case NAME: name = read_name(r, &f); break;
    case TYPE: type = trm_wire_int(&f); break;
    case REFERENCE: attr.reference = read_name(r, &f); break;
    case F:
    case FLOATS: read_numbers(r, &f, TRM_WIRE_FIXED32, &values); break;
    case I:
    case INTS: read_numbers(r, &f, TRM_WIRE_VARINT, &values); break;
    case S:
    case STRINGS: TRM_PUSH(r->arena, values.strings, read_string(r, &f)); break;
    case T: {
      trm_onnx_tensor tensor = read_tensor(r, trm_wire_bytes(&f));
      attr.tensor = trm_copy(r->arena, &tensor, sizeof tensor);
    } break;
    case G: {
      trm_onnx_graph graph = read_graph(r, trm_wire_bytes(&f));
      attr.graph = trm_copy(r->arena, &graph, sizeof graph);
    } break;
    case TENSORS:
    case GRAPHS: attr.refused = "a list of tensors or graphs"; break;
    case TYPE_PROTO:
    case TYPE_PROTOS: attr.refused = "a type"; break;
    case SPARSE_TENSOR:
    case SPARSE_TENSORS: attr.refused = "a sparse tensor"; break;
    default: break;
    }
  }
  if (attr.reference && !*attr.reference) attr.reference = NULL;
  attr.plain = plain_attr(r, name, type, values);
  return attr;
}

static void add_attr(reader *r, trm_onnx_node *node, trm_onnx_attr attr) {
  const trm_attr *plain = &attr.plain;
  bool is_hint = !strncmp(plain->name, "__", 2);
  TRM_PUSH(r->arena, *(is_hint ? &node->hints : &node->attrs), attr);
  if (plain->kind == TRM_ATTR_STRINGS && !strcmp(plain->name, "__file") && *plain->strings[0])
    node->origin.file = plain->strings[0];
}

trm_ints trm_onnx_hint(const trm_onnx_node *node, const char *name) {
  for (int i = 0; i < node->hints.count; i++) {
    const trm_attr *hint = &node->hints.at[i].plain;
    if (hint->kind == TRM_ATTR_INTS && !strcmp(hint->name, name))
      return (trm_ints){hint->ints, hint->count};
  }
  return (trm_ints){0};
}

static int small_hint(const trm_onnx_node *node, const char *name) {
  trm_ints values = trm_onnx_hint(node, name);
  return values.count ? (int)values.at[0] : 0;
}

static trm_onnx_node read_node(reader *r, trm_bytes message) {
  enum { INPUT = 1, OUTPUT, NAME, TYPE, ATTRIBUTE, DOMAIN_NAME = 7, OVERLOAD };
  trm_onnx_node node = {.type = "", .domain = "", .overload = ""};
  for (trm_field f; next(r, &message, &f);) {
    switch (f.number) {
    case INPUT: TRM_PUSH(r->arena, node.inputs, read_name(r, &f)); break;
    case OUTPUT: TRM_PUSH(r->arena, node.outputs, read_name(r, &f)); break;
    case NAME: node.origin.name = read_string(r, &f); break;
    case TYPE: node.type = read_name(r, &f); break;
    case ATTRIBUTE: add_attr(r, &node, read_attr(r, trm_wire_bytes(&f))); break;
    case DOMAIN_NAME: node.domain = read_domain(r, &f); break;
    case OVERLOAD: node.overload = read_name(r, &f); break;

    default: break;
    }
  }
  TRM_REQUIRE(*node.type, "a node has no op type");
  if ((!node.origin.name || !*node.origin.name) && node.outputs.count)
    node.origin.name = node.outputs.at[0];
  node.origin.line = small_hint(&node, "__line");
  node.origin.ipu = small_hint(&node, "__ipu_number");
  node.origin.tile_set = small_hint(&node, "__tile_set") ? TRM_TILES_IO : TRM_TILES_COMPUTE;
  return node;
}

static void set_aside_initialized_inputs(reader *r, trm_onnx_graph *graph) {
  trm_table stored = {.arena = trm_scratch()};
  for (int i = 0; i < graph->initializers.count; i++) {
    const char *name = graph->initializers.at[i].value.name;
    void **slot = trm_table_slot(&stored, name, strlen(name));
    TRM_REQUIRE(!*slot, "initializer '%s' is defined twice", name);
    *slot = graph;
  }
  int kept = 0;
  for (int i = 0; i < graph->inputs.count; i++) {
    const char *name = graph->inputs.at[i].value.name;
    if (!trm_table_find(&stored, name, strlen(name)))
      graph->inputs.at[kept++] = graph->inputs.at[i];
    else
      TRM_PUSH(r->arena, graph->optional_inputs, graph->inputs.at[i]);
  }
  graph->inputs.count = kept;
}

static trm_onnx_graph read_graph(reader *r, trm_bytes message) {
  enum {
    NODE = 1,
    NAME = 2,
    INITIALIZER = 5,
    DESCRIPTION = 10,
    INPUT = 11,
    OUTPUT = 12,
    SPARSE_INITIALIZER = 15
  };
  TRM_REQUIRE(r->depth++ <= TRM_ONNX_MAX_DEPTH, "subgraphs nest deeper than the limit of %d",
              TRM_ONNX_MAX_DEPTH);
  trm_onnx_graph graph = {.name = "", .description = ""};
  for (trm_field f; next(r, &message, &f);) {
    switch (f.number) {
    case NODE: TRM_PUSH(r->arena, graph.nodes, read_node(r, trm_wire_bytes(&f))); break;
    case NAME: graph.name = read_string(r, &f); break;
    case DESCRIPTION: graph.description = read_string(r, &f); break;
    case INITIALIZER:
      TRM_PUSH(r->arena, graph.initializers, read_tensor(r, trm_wire_bytes(&f)));
      TRM_REQUIRE(*graph.initializers.at[graph.initializers.count - 1].value.name,
                  "an initializer has no name");
      break;
    case INPUT:
    case OUTPUT: {
      trm_onnx_declaration declared = read_declaration(r, trm_wire_bytes(&f));
      TRM_REQUIRE(*declared.value.name, "an input or output of a graph has no name");
      TRM_PUSH(r->arena, *(f.number == INPUT ? &graph.inputs : &graph.outputs), declared);
    } break;
    case SPARSE_INITIALIZER: trm_raise(TRM_UNSUPPORTED, "sparse initializers are not supported");
    default: break;
    }
  }
  r->depth--;
  set_aside_initialized_inputs(r, &graph);
  trm_onnx_expose_packing(r->arena, &graph);
  return graph;
}

/* Sets `opset` if the entry is for ONNX's own domain. */
static void read_opset(reader *r, trm_bytes message, int64_t *opset) {
  enum { DOMAIN_NAME = 1, VERSION = 2 };
  const char *domain = "";
  int version = 0;
  for (trm_field f; next(r, &message, &f);) {
    if (f.number == DOMAIN_NAME) domain = read_domain(r, &f);
    if (f.number == VERSION) version = read_small_int(&f);
  }
  if (!*domain) *opset = version;
}

static trm_onnx_property read_property(reader *r, trm_bytes message) {
  enum { KEY = 1, VALUE = 2 };
  trm_onnx_property property = {"", ""};
  for (trm_field f; next(r, &message, &f);) {
    if (f.number == KEY) property.key = read_string(r, &f);
    if (f.number == VALUE) property.value = read_string(r, &f);
  }
  return property;
}

static const char *function_key(const char *domain, const char *name, const char *overload) {
  return trm_format(trm_scratch(), "%zu %zu %s%s%s", strlen(domain), strlen(name), domain, name,
                    overload);
}

static void read_function(reader *r, trm_bytes message, trm_table *functions) {
  enum { NAME = 1, INPUT = 4, OUTPUT, NODE = 7, OPSET = 9, DOMAIN_NAME, DEFAULT, OVERLOAD = 13 };
  trm_onnx_function *function = TRM_NEW(r->arena, trm_onnx_function, 1);
  trm_onnx_graph *body = &function->body;
  const char *domain = "", *overload = "";
  body->name = "";
  for (trm_field f; next(r, &message, &f);) {
    switch (f.number) {
    case NAME: body->name = read_name(r, &f); break;
    case INPUT: TRM_PUSH(r->arena, body->inputs, undeclared(read_name(r, &f))); break;
    case OUTPUT: TRM_PUSH(r->arena, body->outputs, undeclared(read_name(r, &f))); break;
    case NODE: TRM_PUSH(r->arena, body->nodes, read_node(r, trm_wire_bytes(&f))); break;
    case OPSET: read_opset(r, trm_wire_bytes(&f), &function->opset); break;
    case DOMAIN_NAME: domain = read_domain(r, &f); break;
    case DEFAULT: TRM_PUSH(r->arena, function->defaults, read_attr(r, trm_wire_bytes(&f))); break;
    case OVERLOAD: overload = read_name(r, &f); break;
    default: break;
    }
  }
  trm_onnx_order_nodes(body);
  const char *key = function_key(domain, body->name, overload);
  void **slot = trm_table_slot(functions, key, strlen(key));
  TRM_REQUIRE(!*slot, "function '%s' is defined twice", body->name);
  *slot = function;
}

trm_onnx_function *trm_onnx_callee(const trm_onnx_model *model, const trm_onnx_node *node) {
  if (!model->functions.count) return NULL;
  trm_arena mark = *trm_scratch();
  const char *key = function_key(node->domain, node->type, node->overload);
  trm_onnx_function *function = trm_table_find(&model->functions, key, strlen(key));
  trm_arena_rewind(trm_scratch(), mark);
  return function;
}

void trm_onnx_read(trm_onnx_model *model, trm_bytes bytes) {
  enum {
    PRODUCER = 2,
    DOMAIN_NAME = 4,
    VERSION,
    DESCRIPTION,
    GRAPH,
    OPSET,
    PROPERTY = 14,
    FUNCTION = 25
  };
  static const char pointer[] = "version https://git-lfs";
  TRM_REQUIRE(bytes.size < sizeof pointer || memcmp(bytes.at, pointer, sizeof pointer - 1) != 0,
              "this is a Git LFS pointer, not the model itself; run 'git lfs pull'");
  reader r = {.arena = &model->arena, .model = model};
  trm_onnx_info *info = &model->info;
  info->producer = info->domain = info->description = "";
  for (trm_field f; next(&r, &bytes, &f);) {
    if (f.number == PRODUCER) info->producer = read_string(&r, &f);
    if (f.number == DOMAIN_NAME) info->domain = read_string(&r, &f);
    if (f.number == VERSION) info->version = trm_wire_int(&f);
    if (f.number == DESCRIPTION) info->description = read_string(&r, &f);
    if (f.number == GRAPH) model->graph = read_graph(&r, trm_wire_bytes(&f));
    if (f.number == OPSET) read_opset(&r, trm_wire_bytes(&f), &model->opset);
    if (f.number == PROPERTY)
      TRM_PUSH(r.arena, model->properties, read_property(&r, trm_wire_bytes(&f)));
    if (f.number == FUNCTION) read_function(&r, trm_wire_bytes(&f), &model->functions);
  }
  TRM_REQUIRE(model->graph.name, "this is not an ONNX model, or it is truncated: it has no graph");
  trm_onnx_order_nodes(&model->graph);
}
