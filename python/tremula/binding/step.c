/* tremula/step.h and tremula/autodiff.h. */
#include "binding.h"

static const char capsule_name[] = "tremula.Step";

typedef bool converter(PyObject *keeper, PyObject *item, void *out);

/* A tuple as an array that lives as long as `keeper`. */
static void *to_array(PyObject *keeper, PyObject *tuple, converter *convert, size_t size,
                      int *out_count) {
  Py_ssize_t count = PyTuple_Size(tuple);
  char *items = count < 0 ? NULL : bind_alloc(keeper, count, size);
  for (Py_ssize_t i = 0; items && i < count; i++)
    if (!convert(keeper, PyTuple_GetItem(tuple, i), items + (size_t)i * size)) return NULL;
  *out_count = (int)count;
  return items;
}

static bool to_ids(PyObject *keeper, PyObject *tuple, const int32_t **out_ids, int *out_count) {
  *out_ids = bind_ids(keeper, tuple, out_count);
  return *out_ids != NULL;
}

static bool to_anchor(PyObject *keeper, PyObject *item, void *out) {
  trm_anchor *anchor = out;
  return PyArg_ParseTuple(item, "siiii", &anchor->name, &anchor->tensor, &anchor->role,
                          &anchor->returns, &anchor->period);
}

static bool to_group(PyObject *keeper, PyObject *item, void *out) {
  trm_weight_group *group = out;
  PyObject *weights, *values, *replicas;
  if (!PyArg_ParseTuple(item, "OO!IO", &weights, &PyTuple_Type, &values, &group->constant,
                        &replicas))
    return false;
  for (int i = 0; i < PyTuple_Size(values) && i < TRM_HYPERPARAMETER_SLOTS; i++)
    if (!PyArg_Parse(PyTuple_GetItem(values, i), "d", &group->values[i])) return false;
  return to_ids(keeper, weights, &group->weights, &group->weight_count) &&
         to_ids(keeper, replicas, &group->replica_groups, &group->replica_count);
}

static bool to_clipping(PyObject *keeper, PyObject *item, void *out) {
  trm_clipping *clipping = out;
  PyObject *weights;
  return PyArg_ParseTuple(item, "Od", &weights, &clipping->max_norm) &&
         to_ids(keeper, weights, &clipping->weights, &clipping->weight_count);
}

static bool to_optimizer(PyObject *keeper, PyObject *item, trm_optimizer *out) {
  PyObject *groups, *clippings;
  if (!PyArg_ParseTuple(item, "iIOOd(iiii)", &out->method, &out->flags, &groups, &clippings,
                        &out->loss_scale, &out->accumulator_type, &out->state_types[0],
                        &out->state_types[1], &out->state_types[2]))
    return false;
  out->groups = to_array(keeper, groups, to_group, sizeof *out->groups, &out->group_count);
  if (!out->groups) return false;
  out->clippings =
      to_array(keeper, clippings, to_clipping, sizeof *out->clippings, &out->clipping_count);
  return out->clippings != NULL;
}

static bool to_loss_scaling(PyObject *keeper, PyObject *item, trm_loss_scaling *out) {
  PyObject *tracked;
  int products_only;
  if (!PyArg_ParseTuple(item, "ddipO", &out->bin_edge, &out->threshold, &out->period,
                        &products_only, &tracked))
    return false;
  out->products_only = products_only;
  return to_ids(keeper, tracked, &out->tracked, &out->tracked_count);
}

/* The step lives in its module, which its capsule therefore holds. */
static void release_module(PyObject *capsule) { Py_XDECREF(PyCapsule_GetContext(capsule)); }

static PyObject *from_step(trm_module *module, const trm_step *step) {
  PyObject *owner = bind_from_module(module);
  PyObject *capsule = owner ? PyCapsule_New((void *)step, capsule_name, release_module) : NULL;
  if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(owner));
  return Py_BuildValue("NN", owner, capsule);
}

int bind_to_step(PyObject *capsule, void *out_step) {
  return (*(const trm_step **)out_step = PyCapsule_GetPointer(capsule, capsule_name)) != NULL;
}

static PyObject *create(PyObject *keeper, PyObject *args) {
  trm_module *forward, *module;
  const trm_step *step;
  trm_step_options o = {0};
  trm_optimizer optimizer;
  trm_loss_scaling scaling;
  PyObject *anchors, *packed_optimizer, *packed_scaling, *recomputed, *checkpoints;
  if (!PyArg_ParseTuple(args, "O&(iii)OOiiO(iOO)", bind_to_module, &forward, &o.iterations,
                        &o.accumulation, &o.replicas, &anchors, &packed_optimizer, &o.loss,
                        &o.reduction, &packed_scaling, &o.recompute, &recomputed, &checkpoints))
    return NULL;
  if (packed_optimizer != Py_None) o.optimizer = &optimizer;
  if (packed_scaling != Py_None) o.automatic_loss_scaling = &scaling;
  o.anchors = to_array(keeper, anchors, to_anchor, sizeof *o.anchors, &o.anchor_count);
  if (!o.anchors || (o.optimizer && !to_optimizer(keeper, packed_optimizer, &optimizer)) ||
      (o.automatic_loss_scaling && !to_loss_scaling(keeper, packed_scaling, &scaling)) ||
      !to_ids(keeper, recomputed, &o.recomputed, &o.recomputed_count) ||
      !to_ids(keeper, checkpoints, &o.checkpoints, &o.checkpoint_count) ||
      bind_failed(trm_step_create(forward, &o, &module, &step)))
    return NULL;
  return from_step(module, step);
}

static PyObject *set_optimizer(PyObject *keeper, PyObject *args) {
  const trm_step *step;
  trm_session *session;
  trm_optimizer optimizer;
  PyObject *packed;
  if (!PyArg_ParseTuple(args, "O&O&O", bind_to_step, &step, bind_to_session, &session, &packed) ||
      !to_optimizer(keeper, packed, &optimizer))
    return NULL;
  /* It waits for any run in progress, which may itself need the interpreter. */
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_step_set_optimizer(step, session, &optimizer);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static PyObject *start_state(PyObject *keeper, PyObject *args) {
  const trm_step *step;
  trm_session *session;
  trm_optimizer optimizer;
  PyObject *packed, *listed;
  const int32_t *weights;
  int count;
  if (!PyArg_ParseTuple(args, "O&O&OO", bind_to_step, &step, bind_to_session, &session, &packed,
                        &listed) ||
      !to_optimizer(keeper, packed, &optimizer) || !to_ids(keeper, listed, &weights, &count))
    return NULL;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_step_start_state(step, session, &optimizer, weights, count);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static bool to_gradient_graph(PyObject *keeper, PyObject *item, void *out) {
  trm_gradient_graph *graph = out;
  PyObject *provided, *saved, *required;
  return PyArg_ParseTuple(item, "iiOOO", &graph->forward, &graph->gradient, &provided, &saved,
                          &required) &&
         to_ids(keeper, provided, &graph->provided, &graph->provided_count) &&
         to_ids(keeper, saved, &graph->saved, &graph->saved_count) &&
         to_ids(keeper, required, &graph->required, &graph->required_count);
}

static PyObject *from_ids(const int32_t *ids, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) PyTuple_SetItem(tuple, i, PyLong_FromLong(ids[i]));
  return tuple;
}

static PyObject *gradient_graphs(PyObject *keeper, PyObject *args) {
  trm_module *module;
  PyObject *packed_request, *packed_known;
  trm_gradient_graph request;
  int known_count, count;
  if (!PyArg_ParseTuple(args, "O&OO", bind_to_module, &module, &packed_request, &packed_known) ||
      !to_gradient_graph(keeper, packed_request, &request))
    return NULL;
  const trm_gradient_graph *r,
      *known = to_array(keeper, packed_known, to_gradient_graph, sizeof *known, &known_count);
  if (!known ||
      bind_failed(trm_graph_differentiate(module, &request, known, known_count, &r, &count)))
    return NULL;
  PyObject *results = PyTuple_New(count);
  for (int i = 0; results && i < count; i++, r++)
    PyTuple_SetItem(
        results, i,
        Py_BuildValue("iiNNN", r->forward, r->gradient, from_ids(r->provided, r->provided_count),
                      from_ids(r->saved, r->saved_count),
                      from_ids(r->required, r->required_count)));
  return results;
}

static PyObject *create_passes(PyObject *keeper, PyObject *args) {
  trm_module *forward, *module;
  PyObject *outputs, *inputs;
  const int32_t *provided, *required;
  int provided_count, required_count;
  if (!PyArg_ParseTuple(args, "O&OO", bind_to_module, &forward, &outputs, &inputs) ||
      !to_ids(keeper, outputs, &provided, &provided_count) ||
      !to_ids(keeper, inputs, &required, &required_count) ||
      bind_failed(
          trm_passes_create(forward, provided, provided_count, required, required_count, &module)))
    return NULL;
  return bind_from_module(module);
}

static PyObject *with_keeper(PyCFunction function, PyObject *args) {
  PyObject *keeper = PyList_New(0), *result = keeper ? function(keeper, args) : NULL;
  Py_XDECREF(keeper);
  return result;
}

static PyObject *step_create(PyObject *self, PyObject *args) { return with_keeper(create, args); }

static PyObject *step_set_optimizer(PyObject *self, PyObject *args) {
  return with_keeper(set_optimizer, args);
}

static PyObject *step_start_state(PyObject *self, PyObject *args) {
  return with_keeper(start_state, args);
}

static PyObject *differentiate(PyObject *self, PyObject *args) {
  return with_keeper(gradient_graphs, args);
}

static PyObject *passes_create(PyObject *self, PyObject *args) {
  return with_keeper(create_passes, args);
}

static PyObject *step_variable(PyObject *self, PyObject *args) {
  const trm_step *step;
  int tensor, role;
  if (!PyArg_ParseTuple(args, "O&ii", bind_to_step, &step, &tensor, &role)) return NULL;
  return PyLong_FromLong(trm_step_variable(step, tensor, (trm_role)role));
}

PyMethodDef bind_step_methods[] = {
    {"step_create", step_create, METH_VARARGS, NULL},
    {"step_variable", step_variable, METH_VARARGS, NULL},
    {"step_set_optimizer", step_set_optimizer, METH_VARARGS, NULL},
    {"step_start_state", step_start_state, METH_VARARGS, NULL},
    {"differentiate", differentiate, METH_VARARGS, NULL},
    {"passes_create", passes_create, METH_VARARGS, NULL},
    {0},
};
