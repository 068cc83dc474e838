/* tremula/export.h. */
#include "binding.h"

static PyObject *module_export(PyObject *self, PyObject *args) {
  trm_module *module;
  trm_session_options compiling = {0};
  trm_export_options options = {.compiling = &compiling};
  int checks, rounds, overflow;
  PyObject *step;
  Py_ssize_t bytes;
  if (!PyArg_ParseTuple(args, "O&O&Oysy#(ippis)", bind_to_module, &module, bind_to_session,
                        &options.session, &step, &options.folder, &options.name, &options.transfers,
                        &bytes, &compiling.replicas, &checks, &rounds, &overflow,
                        &compiling.disabled_passes) ||
      (step != Py_None && !bind_to_step(step, &options.step)))
    return NULL;
  options.transfer_count = (int)((size_t)bytes / sizeof *options.transfers);
  compiling.check_floating_point = checks;
  compiling.stochastic_rounding = rounds;
  compiling.float16_overflow = (trm_overflow)overflow;
  PyThreadState *thread = PyEval_SaveThread();
  trm_status status = trm_module_export(module, &options);
  PyEval_RestoreThread(thread);
  return bind_failed(status) ? NULL : Py_NewRef(Py_None);
}

static PyObject *weights_checksum(PyObject *self, PyObject *args) {
  unsigned long long so_far;
  Py_buffer data;
  if (!PyArg_ParseTuple(args, "Ky*", &so_far, &data)) return NULL;
  uint64_t sum = trm_weights_checksum(so_far, data.buf, (size_t)data.len);
  PyBuffer_Release(&data);
  return PyLong_FromUnsignedLongLong(sum);
}

PyMethodDef bind_export_methods[] = {
    {"module_export", module_export, METH_VARARGS, NULL},
    {"weights_checksum", weights_checksum, METH_VARARGS, NULL},
    {0},
};
