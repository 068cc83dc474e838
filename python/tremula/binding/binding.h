/* The extension module tremula._core. It uses the public C API alone.
 *
 * Each NAME.c beside this file defines `PyMethodDef bind_NAME_methods[]`; the build gathers them.
 */
#ifndef TREMULA_BINDING_H
#define TREMULA_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <tremula/tremula.h>

/* From Python 3.12 on, the headers may define these without the new reference that Python 3.11
 * needs, and one build serves both. Return Py_NewRef(Py_None) or PyBool_FromLong(...) instead. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef Py_RETURN_RICHCOMPARE
#pragma GCC poison Py_RETURN_NONE Py_RETURN_TRUE Py_RETURN_FALSE
#pragma GCC poison Py_RETURN_NOTIMPLEMENTED Py_RETURN_RICHCOMPARE

/* Gives the module the C API's constants. False with an exception set on failure. */
bool bind_add_constants(PyObject *module);

/* Frees a status. If it is a failure, sets tremula.Error (unless an exception is already set) and
 * returns true. */
bool bind_failed(trm_status status);

/* Converters for "O&". */
int bind_to_module(PyObject *capsule, void *out_module);
int bind_to_session(PyObject *capsule, void *out_session);
int bind_to_step(PyObject *capsule, void *out_step);
int bind_to_model(PyObject *capsule, void *out_model);
/* From (dtype, dims). */
int bind_to_type(PyObject *pair, void *out_type);

/* Takes ownership of the module. */
PyObject *bind_from_module(trm_module *module);
PyObject *bind_from_type(const trm_type *type);
/* Names from files need not be valid UTF-8. NULL gives None. */
PyObject *bind_from_text(const char *text);

/* Zeroed memory that lives as long as `keeper`, a list. NULL with an exception set on failure. */
void *bind_alloc(PyObject *keeper, Py_ssize_t count, size_t size);
/* A tuple of integers, likewise. */
int32_t *bind_ids(PyObject *keeper, PyObject *tuple, int *out_count);

/* From (variants, kind, given), whose bytes it borrows. NULL with an exception set on failure. */
trm_variants *bind_to_call(PyObject *keeper, PyObject *triple, trm_call *out_call);

/* A `should_stop` that runs signal handlers. After the run, the second raises what one raised, and
 * gives whether there was any. */
bool bind_should_stop(void *context);
bool bind_raise_interruption(void);

/* Runs without the interpreter's lock. False with an exception. */
bool bind_run(trm_session *session, const trm_binding *bindings, int count);

#endif
