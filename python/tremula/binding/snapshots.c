/* Checks that are made before every run, and so must take nanoseconds for each thing looked at. */
#include <string.h>

#include "binding.h"

/* A run leaves none of this in the cache, so the loops fetch what they need this many steps early.
 */
enum { LOOK_AHEAD = 8 };

static void prefetch_item(PyObject *tuple, Py_ssize_t index, Py_ssize_t count) {
  if (index < count) __builtin_prefetch(PyTuple_GetItem(tuple, index));
}

/* Each of these gives 1 if nothing has changed, 0 if something has, and -1 with an exception. */

/* `entries` has a dict, a key and the value that it had, again and again. */
static int same_entries(PyObject *entries, PyObject *absent) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(entries); i + 2 < count; i += 3) {
    prefetch_item(entries, i + 3 * (Py_ssize_t)LOOK_AHEAD, count);
    PyObject *value =
        PyDict_GetItemWithError(PyTuple_GetItem(entries, i), PyTuple_GetItem(entries, i + 1));
    if (!value && PyErr_Occurred()) return -1;
    if ((value ? value : absent) != PyTuple_GetItem(entries, i + 2)) return 0;
  }
  return 1;
}

/* Likewise an object, a name and a value. An empty cell raises ValueError. */
static int same_attributes(PyObject *attributes, PyObject *absent) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(attributes); i + 2 < count; i += 3) {
    PyObject *value =
        PyObject_GetAttr(PyTuple_GetItem(attributes, i), PyTuple_GetItem(attributes, i + 1));
    bool is_same = (value ? value : absent) == PyTuple_GetItem(attributes, i + 2);
    if (!value && !PyErr_ExceptionMatches(PyExc_AttributeError) &&
        !PyErr_ExceptionMatches(PyExc_ValueError))
      return -1;
    PyErr_Clear();
    Py_XDECREF(value);
    if (!is_same) return 0;
  }
  return 1;
}

static int same_items(PyObject *container, PyObject *items) {
  Py_ssize_t count = PyObject_Size(container);
  if (count < 0) return -1;
  if (count != PyTuple_Size(items)) return 0;
  if (!count) return 1;
  PyObject *iterator = PyObject_GetIter(container);
  bool is_same = iterator;
  for (Py_ssize_t i = 0; is_same && i < count; i++) {
    PyObject *item = PyIter_Next(iterator);
    is_same = item == PyTuple_GetItem(items, i);
    Py_XDECREF(item);
  }
  Py_XDECREF(iterator);
  return PyErr_Occurred() ? -1 : is_same;
}

/* `contents` has a container and a tuple of the items that it had, again and again. */
static int same_contents(PyObject *contents) {
  int is_same = 1;
  for (Py_ssize_t i = 0, count = PyTuple_Size(contents); is_same > 0 && i + 1 < count; i += 2) {
    prefetch_item(contents, i + 2 * (Py_ssize_t)LOOK_AHEAD, count);
    is_same = same_items(PyTuple_GetItem(contents, i), PyTuple_GetItem(contents, i + 1));
  }
  return is_same;
}

/* Whether all places hold the very objects that they did. `absent` stands for no object. */
static PyObject *same_objects(PyObject *self, PyObject *snapshot) {
  PyObject *entries, *attributes, *contents, *absent;
  if (!PyArg_UnpackTuple(snapshot, "snapshot", 4, 4, &entries, &attributes, &contents, &absent))
    return NULL;
  int is_same = same_entries(entries, absent);
  if (is_same > 0) is_same = same_attributes(attributes, absent);
  if (is_same > 0) is_same = same_contents(contents);
  return is_same < 0 || PyErr_Occurred() ? NULL : PyBool_FromLong(is_same);
}

typedef struct {
  const char *start;
  size_t size;
} region;

/* Joins the contents of some regions of memory, which are given packed in bytes. */
static PyObject *read_regions(PyObject *self, PyObject *packed) {
  char *list;
  Py_ssize_t bytes;
  if (PyBytes_AsStringAndSize(packed, &list, &bytes)) return NULL;
  const region *regions = (const region *)list, *end = regions + (size_t)bytes / sizeof *regions;
  size_t total = 0;
  for (const region *each = regions; each < end; each++) total += each->size;
  PyObject *result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)total);
  char *to = result ? PyBytes_AsString(result) : NULL;
  for (const region *each = regions; to && each < end; to += each++->size)
    memcpy(to, each->start, each->size);
  return result;
}

/* Whether they still read as `contents`. It looks no further than the first that does not. */
static PyObject *same_regions(PyObject *self, PyObject *record) {
  PyObject *packed, *contents;
  char *list, *expected;
  Py_ssize_t bytes, left;
  if (!PyArg_UnpackTuple(record, "record", 2, 2, &packed, &contents) ||
      PyBytes_AsStringAndSize(packed, &list, &bytes) ||
      PyBytes_AsStringAndSize(contents, &expected, &left))
    return NULL;
  const region *each = (const region *)list, *end = each + (size_t)bytes / sizeof *each;
  for (; each < end && each->size <= (size_t)left; each++) {
    if (end - each > LOOK_AHEAD) {
      __builtin_prefetch(each[LOOK_AHEAD].start);
      __builtin_prefetch(each[LOOK_AHEAD].start + each[LOOK_AHEAD].size - 1);
    }
    if (memcmp(expected, each->start, each->size) != 0) break;
    expected += each->size;
    left -= (Py_ssize_t)each->size;
  }
  return PyBool_FromLong(each == end);
}

PyMethodDef bind_snapshots_methods[] = {
    {"same_objects", same_objects, METH_O, NULL},
    {"read_regions", read_regions, METH_O, NULL},
    {"same_regions", same_regions, METH_O, NULL},
    {0},
};
