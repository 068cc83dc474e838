/* tremula/graph.h. */
#include "binding.h"

static const char capsule_name[] = "tremula.Module";

static void free_module(PyObject *capsule) {
  trm_module_free(PyCapsule_GetPointer(capsule, capsule_name));
}

PyObject *bind_from_module(trm_module *module) {
  PyObject *capsule = PyCapsule_New(module, capsule_name, free_module);
  if (!capsule) trm_module_free(module);
  return capsule;
}

int bind_to_module(PyObject *capsule, void *out_module) {
  return (*(trm_module **)out_module = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

static PyObject *none_unless(trm_status status) {
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static PyObject *module_create(PyObject *self, PyObject *unused) {
  trm_module *module;
  return bind_failed(trm_module_create(&module)) ? NULL : bind_from_module(module);
}

static void keep_text(void *context, const char *text) {
  *(PyObject **)context = bind_from_text(text);
}

static PyObject *module_print(PyObject *self, PyObject *capsule) {
  trm_module *module;
  PyObject *text = NULL;
  if (!bind_to_module(capsule, &module)) return NULL;
  return bind_failed(trm_module_print(module, keep_text, &text)) ? NULL : text;
}

static PyObject *module_verify(PyObject *self, PyObject *capsule) {
  trm_module *module;
  return bind_to_module(capsule, &module) ? none_unless(trm_module_verify(module)) : NULL;
}

static PyObject *graph_count(PyObject *self, PyObject *capsule) {
  trm_module *module;
  return bind_to_module(capsule, &module) ? PyLong_FromLong(trm_module_graph_count(module)) : NULL;
}

static PyObject *graph_create(PyObject *self, PyObject *args) {
  trm_module *module;
  const char *name;
  trm_graph_id graph;
  if (!PyArg_ParseTuple(args, "O&s", bind_to_module, &module, &name)) return NULL;
  return bind_failed(trm_graph_create(module, name, &graph)) ? NULL : PyLong_FromLong(graph);
}

static PyObject *graph_name(PyObject *self, PyObject *args) {
  trm_module *module;
  const char *name;
  trm_graph_id graph;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &graph)) return NULL;
  return bind_failed(trm_graph_name(module, graph, &name)) ? NULL : bind_from_text(name);
}

static PyObject *add_tensor(PyObject *self, PyObject *args) {
  trm_module *module;
  int graph, kind, tensor;
  const char *name;
  trm_type type;
  Py_buffer data;
  if (!PyArg_ParseTuple(args, "O&iisO&z*", bind_to_module, &module, &graph, &kind, &name,
                        bind_to_type, &type, &data))
    return NULL;
  bool failed = data.buf && type.rank <= TRM_MAX_RANK && (size_t)data.len != trm_type_bytes(&type);
  if (failed)
    PyErr_SetString(PyExc_ValueError, "the data does not have the size of its type");
  else
    failed = bind_failed(
        trm_graph_add_tensor(module, graph, (trm_tensor_kind)kind, name, &type, data.buf, &tensor));
  PyBuffer_Release(&data);
  return failed ? NULL : PyLong_FromLong(tensor);
}

typedef trm_status list_setter(trm_module *module, int32_t owner, const trm_tensor_id *ids,
                               int count);

static PyObject *set_list(PyObject *args, list_setter *set) {
  trm_module *module;
  int owner, count;
  PyObject *tuple;
  if (!PyArg_ParseTuple(args, "O&iO", bind_to_module, &module, &owner, &tuple)) return NULL;
  PyObject *keeper = PyList_New(0);
  int32_t *ids = keeper ? bind_ids(keeper, tuple, &count) : NULL;
  PyObject *result = ids ? none_unless(set(module, owner, ids, count)) : NULL;
  Py_XDECREF(keeper);
  return result;
}

static PyObject *set_outputs(PyObject *self, PyObject *args) {
  return set_list(args, trm_graph_set_outputs);
}

static PyObject *reconnect(PyObject *self, PyObject *args) {
  return set_list(args, trm_op_reconnect);
}

static PyObject *move_input(PyObject *self, PyObject *args) {
  trm_module *module;
  int input, position;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_module, &module, &input, &position)) return NULL;
  return none_unless(trm_graph_move_input(module, input, position));
}

/* From (name, kind, values). */
static bool to_attr(PyObject *keeper, PyObject *triple, trm_attr *attr) {
  int kind;
  PyObject *values;
  if (!PyArg_ParseTuple(triple, "siO!", &attr->name, &kind, &PyTuple_Type, &values)) return false;
  attr->kind = (trm_attr_kind)kind;
  attr->count = (int)PyTuple_Size(values);
  char *items = bind_alloc(keeper, attr->count, sizeof(int64_t));
  const char *format = kind == TRM_ATTR_FLOATS ? "d" : kind == TRM_ATTR_STRINGS ? "s" : "L";
  for (int i = 0; items && i < attr->count; i++)
    if (!PyArg_Parse(PyTuple_GetItem(values, i), format, items + i * sizeof(int64_t))) return false;
  attr->ints = (void *)items;
  attr->floats = (void *)items;
  attr->strings = (void *)items;
  return items != NULL;
}

static PyObject *from_attr(const trm_attr *attr) {
  PyObject *values = PyTuple_New(attr->count);
  for (int i = 0; values && i < attr->count; i++)
    PyTuple_SetItem(values, i,
                    attr->kind == TRM_ATTR_FLOATS    ? PyFloat_FromDouble(attr->floats[i])
                    : attr->kind == TRM_ATTR_STRINGS ? bind_from_text(attr->strings[i])
                                                     : PyLong_FromLongLong(attr->ints[i]));
  return Py_BuildValue("siN", attr->name, (int)attr->kind, values);
}

static bool to_operands(PyObject *keeper, PyObject *inputs, PyObject *attrs, trm_op_desc *desc) {
  desc->inputs = bind_ids(keeper, inputs, &desc->input_count);
  desc->attr_count = (int)PyTuple_Size(attrs);
  trm_attr *converted =
      desc->inputs ? bind_alloc(keeper, desc->attr_count, sizeof *converted) : NULL;
  for (int i = 0; converted && i < desc->attr_count; i++)
    if (!to_attr(keeper, PyTuple_GetItem(attrs, i), &converted[i])) return false;
  desc->attrs = converted;
  return converted != NULL;
}

static PyObject *add_op(PyObject *self, PyObject *args) {
  trm_module *module;
  trm_op_desc desc = {0};
  trm_origin *origin = &desc.origin;
  int graph, in_place, tile_set, op;
  PyObject *inputs, *attrs;
  if (!PyArg_ParseTuple(args, "O&isOO!ip(zziii)", bind_to_module, &module, &graph, &desc.type,
                        &inputs, &PyTuple_Type, &attrs, &desc.output_count, &in_place,
                        &origin->name, &origin->file, &origin->line, &origin->ipu, &tile_set))
    return NULL;
  desc.in_place = in_place;
  origin->tile_set = (trm_tile_set)tile_set;
  PyObject *keeper = PyList_New(0);
  bool added = keeper && to_operands(keeper, inputs, attrs, &desc) &&
               !bind_failed(trm_graph_add_op(module, graph, &desc, &op));
  Py_XDECREF(keeper);
  return added ? PyLong_FromLong(op) : NULL;
}

static PyObject *set_attr(PyObject *self, PyObject *args) {
  trm_module *module;
  int op;
  trm_attr attr;
  PyObject *triple;
  if (!PyArg_ParseTuple(args, "O&iO!", bind_to_module, &module, &op, &PyTuple_Type, &triple))
    return NULL;
  PyObject *keeper = PyList_New(0);
  PyObject *result = keeper && to_attr(keeper, triple, &attr)
                         ? none_unless(trm_op_set_attr(module, op, &attr))
                         : NULL;
  Py_XDECREF(keeper);
  return result;
}

static PyObject *add_ordering(PyObject *self, PyObject *args) {
  trm_module *module;
  int before, after;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_module, &module, &before, &after)) return NULL;
  return none_unless(trm_op_add_ordering(module, before, after));
}

static PyObject *set_input(PyObject *self, PyObject *args) {
  trm_module *module;
  int op, index, tensor;
  if (!PyArg_ParseTuple(args, "O&iii", bind_to_module, &module, &op, &index, &tensor)) return NULL;
  return none_unless(trm_op_set_input(module, op, index, tensor));
}

static PyObject *erase_op(PyObject *self, PyObject *args) {
  trm_module *module;
  int op;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &op)) return NULL;
  return none_unless(trm_op_erase(module, op));
}

static PyObject *withdraw_op(PyObject *self, PyObject *args) {
  trm_module *module;
  int op;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &op)) return NULL;
  return none_unless(trm_op_withdraw(module, op));
}

static PyObject *set_tensor_name(PyObject *self, PyObject *args) {
  trm_module *module;
  int tensor;
  const char *name;
  if (!PyArg_ParseTuple(args, "O&is", bind_to_module, &module, &tensor, &name)) return NULL;
  return none_unless(trm_tensor_set_name(module, tensor, name));
}

static bool to_tensor_info(PyObject *args, trm_tensor_info *info) {
  trm_module *module;
  int tensor;
  return PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &tensor) &&
         !bind_failed(trm_tensor_describe(module, tensor, info));
}

static PyObject *describe_tensor(PyObject *self, PyObject *args) {
  trm_tensor_info info;
  if (!to_tensor_info(args, &info)) return NULL;
  return Py_BuildValue("NNiii", bind_from_text(info.name), bind_from_type(&info.type),
                       (int)info.kind, info.graph, info.producer);
}

static PyObject *tensor_data(PyObject *self, PyObject *args) {
  trm_tensor_info info;
  if (!to_tensor_info(args, &info)) return NULL;
  if (!info.data) return Py_NewRef(Py_None);
  return PyByteArray_FromStringAndSize(info.data, (Py_ssize_t)trm_type_bytes(&info.type));
}

static PyObject *describe_op(PyObject *self, PyObject *args) {
  trm_module *module;
  int op;
  trm_op_info info;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &op) ||
      bind_failed(trm_op_describe(module, op, &info)))
    return NULL;
  PyObject *attrs = PyTuple_New(info.attr_count);
  for (int i = 0; attrs && i < info.attr_count; i++)
    PyTuple_SetItem(attrs, i, from_attr(&info.attrs[i]));
  const trm_origin *origin = &info.origin;
  return Py_BuildValue("siNN(NNiii)", info.type, info.graph, attrs, PyBool_FromLong(info.in_place),
                       bind_from_text(origin->name), bind_from_text(origin->file), origin->line,
                       origin->ipu, (int)origin->tile_set);
}

static PyObject *list_ids(PyObject *self, PyObject *args) {
  trm_module *module;
  int list, owner, count;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_module, &module, &list, &owner) ||
      bind_failed(trm_module_list(module, (trm_list)list, owner, NULL, 0, &count)))
    return NULL;
  int32_t *ids = PyMem_Calloc((size_t)count + 1, sizeof *ids);
  if (!ids) return PyErr_NoMemory();
  PyObject *tuple = bind_failed(trm_module_list(module, (trm_list)list, owner, ids, count, &count))
                        ? NULL
                        : PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, PyLong_FromLong(ids[i]));
  PyMem_Free(ids);
  return tuple;
}

PyMethodDef bind_graph_methods[] = {
    {"module_create", module_create, METH_NOARGS, NULL},
    {"module_print", module_print, METH_O, NULL},
    {"module_verify", module_verify, METH_O, NULL},
    {"graph_count", graph_count, METH_O, NULL},
    {"graph_create", graph_create, METH_VARARGS, NULL},
    {"graph_name", graph_name, METH_VARARGS, NULL},
    {"add_tensor", add_tensor, METH_VARARGS, NULL},
    {"set_outputs", set_outputs, METH_VARARGS, NULL},
    {"add_op", add_op, METH_VARARGS, NULL},
    {"set_attr", set_attr, METH_VARARGS, NULL},
    {"add_ordering", add_ordering, METH_VARARGS, NULL},
    {"set_input", set_input, METH_VARARGS, NULL},
    {"reconnect", reconnect, METH_VARARGS, NULL},
    {"move_input", move_input, METH_VARARGS, NULL},
    {"withdraw_op", withdraw_op, METH_VARARGS, NULL},
    {"erase_op", erase_op, METH_VARARGS, NULL},
    {"set_tensor_name", set_tensor_name, METH_VARARGS, NULL},
    {"describe_tensor", describe_tensor, METH_VARARGS, NULL},
    {"tensor_data", tensor_data, METH_VARARGS, NULL},
    {"describe_op", describe_op, METH_VARARGS, NULL},
    {"list_ids", list_ids, METH_VARARGS, NULL},
    {0},
};
