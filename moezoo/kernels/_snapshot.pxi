# Before each replay: is the model still the one that was recorded? The last step has evicted all of it from the CPU's
# caches, so the time goes to waiting for memory, unless each object is asked for well before it is read.

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030C0000 /* every change of a dictionary gives it a new tag */
    #define IS_UNCHANGED(dictionary, tag) (((PyDictObject *)(dictionary))->ma_version_tag == (tag))
    #define TAG_OF(dictionary) (((PyDictObject *)(dictionary))->ma_version_tag)
    #else
    #define IS_UNCHANGED(dictionary, tag) 0
    #define TAG_OF(dictionary) 0
    #endif
    """
    bint IS_UNCHANGED(PyObject *dictionary, uint64_t tag)
    uint64_t TAG_OF(PyObject *dictionary)
    void __builtin_prefetch(const void *address)

cdef enum:
    AHEAD = 16  # dictionaries


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """The items of some dictionaries, or of classes', by identity. `holds` also prefetches `addresses`."""

    cdef list dictionaries
    cdef list items  # for each dictionary, its keys and values in turn; held, so that no address is used again
    cdef uint64_t[::1] tags, addresses

    def __cinit__(self, list owners not None, addresses):
        self.dictionaries = [<dict>(<PyTypeObject *>x).tp_dict if isinstance(x, type) else x for x in owners]
        self.items = [[part for item in dict.items(dictionary) for part in item] for dictionary in self.dictionaries]
        self.tags = numpy.array([TAG_OF(<PyObject *>dictionary) for dictionary in self.dictionaries], "uint64")
        self.addresses = numpy.array(addresses, "uint64")

    def holds(self):
        cdef Py_ssize_t index, count = len(self.dictionaries)
        for index in range(count):
            __builtin_prefetch(<char *>PyList_GET_ITEM(self.dictionaries, min(index + AHEAD, count - 1)) + 24)
            if IS_UNCHANGED(PyList_GET_ITEM(self.dictionaries, index), self.tags[index]):
                continue
            if not has_items(self.dictionaries[index], self.items[index]):
                return False
        for index in range(self.addresses.shape[0]):
            __builtin_prefetch(<void *>self.addresses[index])
        return True


cdef bint has_items(object dictionary, list items) except -1:
    cdef Py_ssize_t place = 0, done = 0
    cdef PyObject *key
    cdef PyObject *value
    if 2 * PyDict_Size(dictionary) != len(items):
        return False
    while PyDict_Next(dictionary, &place, &key, &value):
        if key != PyList_GET_ITEM(items, done) or value != PyList_GET_ITEM(items, done + 1):
            return False
        done += 2
    return True
