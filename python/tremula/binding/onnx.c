/* tremula/onnx.h. */
#include "binding.h"

static const char model_name[] = "tremula.OnnxModel", scope_name[] = "tremula.OnnxScope";

static void free_model(PyObject *capsule) {
  trm_onnx_free(PyCapsule_GetPointer(capsule, model_name));
}

static void free_scope(PyObject *capsule) {
  trm_onnx_scope_free(PyCapsule_GetPointer(capsule, scope_name));
}

int bind_to_model(PyObject *capsule, void *out_model) {
  return (*(trm_onnx_model **)out_model = PyCapsule_GetPointer(capsule, model_name)) != NULL;
}

static int to_scope(PyObject *capsule, void *out_scope) {
  return (*(trm_onnx_scope **)out_scope = PyCapsule_GetPointer(capsule, scope_name)) != NULL;
}

static PyObject *from_model(trm_onnx_model *model) {
  PyObject *capsule = PyCapsule_New(model, model_name, free_model);
  if (!capsule) trm_onnx_free(model);
  return capsule;
}

static PyObject *open_model(PyObject *self, PyObject *args) {
  PyObject *path;
  trm_onnx_model *model;
  if (!PyArg_ParseTuple(args, "O&", PyUnicode_FSConverter, &path)) return NULL;
  trm_status status = trm_onnx_open(PyBytes_AsString(path), &model);
  Py_DECREF(path);
  return bind_failed(status) ? NULL : from_model(model);
}

static PyObject *parse(PyObject *self, PyObject *args) {
  const char *data, *folder;
  Py_ssize_t bytes, folder_bytes;
  trm_onnx_model *model;
  if (!PyArg_ParseTuple(args, "y#z#", &data, &bytes, &folder, &folder_bytes)) return NULL;
  if (bind_failed(trm_onnx_parse(data, (size_t)bytes, folder, &model))) return NULL;
  return from_model(model);
}

static PyObject *from_value(const trm_onnx_value *value) {
  const trm_type *type = &value->type;
  PyObject *shape = type->rank < 0 ? Py_NewRef(Py_None) : PyTuple_New(type->rank);
  for (int i = 0; shape && i < type->rank; i++)
    PyTuple_SetItem(shape, i,
                    type->dims[i] < 0 ? bind_from_text(value->dim_names[i])
                                      : PyLong_FromLongLong(type->dims[i]));
  return Py_BuildValue("NiNN", bind_from_text(value->name), (int)type->dtype, shape,
                       bind_from_text(value->type_name));
}

/* The inputs (0), the initializers (1), the outputs (2) or the optional inputs. */
static PyObject *values(PyObject *self, PyObject *args) {
  trm_onnx_model *model;
  trm_onnx_info info;
  int which;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_model, &model, &which)) return NULL;
  trm_onnx_describe(model, &info);
  const trm_onnx_value *lists[] = {info.inputs, info.initializers, info.outputs,
                                   info.optional_inputs},
                       *list = lists[which & 3];
  int count = (int[]){info.input_count, info.initializer_count, info.output_count,
                      info.optional_input_count}[which & 3];
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, from_value(&list[i]));
  return tuple;
}

static PyObject *ops(PyObject *self, PyObject *capsule) {
  trm_onnx_model *model;
  trm_onnx_info info;
  if (!bind_to_model(capsule, &model)) return NULL;
  trm_onnx_describe(model, &info);
  PyObject *tuple = PyTuple_New(info.op_count);
  for (int i = 0; tuple && i < info.op_count; i++) {
    const trm_onnx_op_use *use = &info.ops[i];
    PyTuple_SetItem(tuple, i,
                    Py_BuildValue("NNiN", bind_from_text(use->domain), bind_from_text(use->type),
                                  use->count, bind_from_text(use->refusal)));
  }
  return tuple;
}

static PyObject *properties(PyObject *self, PyObject *capsule) {
  trm_onnx_model *model;
  trm_onnx_info info;
  if (!bind_to_model(capsule, &model)) return NULL;
  trm_onnx_describe(model, &info);
  PyObject *tuple = PyTuple_New(info.property_count);
  for (int i = 0; tuple && i < info.property_count; i++)
    PyTuple_SetItem(tuple, i,
                    Py_BuildValue("NN", bind_from_text(info.properties[i].key),
                                  bind_from_text(info.properties[i].value)));
  return tuple;
}

static PyObject *about(PyObject *self, PyObject *capsule) {
  trm_onnx_model *model;
  trm_onnx_info info;
  if (!bind_to_model(capsule, &model)) return NULL;
  trm_onnx_describe(model, &info);
  return Py_BuildValue("NNNNNL", bind_from_text(info.producer), bind_from_text(info.domain),
                       bind_from_text(info.description), bind_from_text(info.graph_name),
                       bind_from_text(info.graph_description), (long long)info.version);
}

static PyObject * override(PyObject *self, PyObject *args) {
  trm_onnx_model *model, *made;
  const char *name;
  if (!PyArg_ParseTuple(args, "O&s", bind_to_model, &model, &name) ||
      bind_failed(trm_onnx_override(model, name, &made)))
    return NULL;
  return from_model(made);
}

static PyObject *content(PyObject *self, PyObject *args) {
  trm_onnx_model *model;
  const char *location;
  const void *data;
  size_t bytes;
  if (!PyArg_ParseTuple(args, "O&z", bind_to_model, &model, &location) ||
      bind_failed(trm_onnx_content(model, location, &data, &bytes)))
    return NULL;
  return PyMemoryView_FromMemory((char *)data, (Py_ssize_t)bytes, PyBUF_READ);
}

static PyObject *set_input_type(PyObject *self, PyObject *args) {
  trm_onnx_model *model;
  const char *name;
  trm_type type;
  if (!PyArg_ParseTuple(args, "O&sO&", bind_to_model, &model, &name, bind_to_type, &type))
    return NULL;
  return bind_failed(trm_onnx_set_input_type(model, name, &type)) ? NULL : Py_NewRef(Py_None);
}

static PyObject *to_module(PyObject *self, PyObject *capsule) {
  trm_onnx_model *model;
  trm_module *module;
  if (!bind_to_model(capsule, &model) || bind_failed(trm_onnx_to_module(model, &module)))
    return NULL;
  return bind_from_module(module);
}

static PyObject *add_initializer(PyObject *self, PyObject *args) {
  trm_onnx_model *model;
  trm_module *module;
  const char *name;
  int graph, kind, tensor;
  if (!PyArg_ParseTuple(args, "O&sO&ii", bind_to_model, &model, &name, bind_to_module, &module,
                        &graph, &kind) ||
      bind_failed(
          trm_onnx_add_initializer(model, name, module, graph, (trm_tensor_kind)kind, &tensor)))
    return NULL;
  return PyLong_FromLong(tensor);
}

static PyObject *scope_create(PyObject *self, PyObject *args) {
  trm_module *module;
  trm_onnx_scope *scope;
  int graph;
  if (!PyArg_ParseTuple(args, "O&i", bind_to_module, &module, &graph) ||
      bind_failed(trm_onnx_scope_create(module, graph, &scope)))
    return NULL;
  PyObject *capsule = PyCapsule_New(scope, scope_name, free_scope);
  if (!capsule) trm_onnx_scope_free(scope);
  return capsule;
}

static PyObject *scope_bind(PyObject *self, PyObject *args) {
  trm_onnx_scope *scope;
  const char *name;
  int tensor;
  if (!PyArg_ParseTuple(args, "O&si", to_scope, &scope, &name, &tensor)) return NULL;
  return bind_failed(trm_onnx_scope_bind(scope, name, tensor)) ? NULL : Py_NewRef(Py_None);
}

static PyObject *scope_find(PyObject *self, PyObject *args) {
  trm_onnx_scope *scope;
  const char *name;
  if (!PyArg_ParseTuple(args, "O&s", to_scope, &scope, &name)) return NULL;
  return PyLong_FromLong(trm_onnx_scope_find(scope, name));
}

static PyObject *import(PyObject *self, PyObject *args) {
  trm_onnx_scope *scope;
  trm_onnx_model *model;
  int training, replicas;
  if (!PyArg_ParseTuple(args, "O&O&pi", to_scope, &scope, bind_to_model, &model, &training,
                        &replicas))
    return NULL;
  trm_onnx_options options = {training, replicas};
  return bind_failed(trm_onnx_import(scope, model, &options)) ? NULL : Py_NewRef(Py_None);
}

PyMethodDef bind_onnx_methods[] = {
    {"onnx_open", open_model, METH_VARARGS, NULL},
    {"onnx_parse", parse, METH_VARARGS, NULL},
    {"onnx_values", values, METH_VARARGS, NULL},
    {"onnx_ops", ops, METH_O, NULL},
    {"onnx_properties", properties, METH_O, NULL},
    {"onnx_about", about, METH_O, NULL},
    {"onnx_override", override, METH_VARARGS, NULL},
    {"onnx_content", content, METH_VARARGS, NULL},
    {"onnx_set_input_type", set_input_type, METH_VARARGS, NULL},
    {"onnx_to_module", to_module, METH_O, NULL},
    {"onnx_add_initializer", add_initializer, METH_VARARGS, NULL},
    {"onnx_scope_create", scope_create, METH_VARARGS, NULL},
    {"onnx_scope_bind", scope_bind, METH_VARARGS, NULL},
    {"onnx_scope_find", scope_find, METH_VARARGS, NULL},
    {"onnx_import", import, METH_VARARGS, NULL},
    {0},
};
