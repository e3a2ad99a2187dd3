# Before each replay: is the model still the one that was recorded?

@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """The items of some dictionaries, or of classes', by identity. Comparing touches no key or value."""

    cdef list dictionaries
    cdef list items  # held, so that no address is used again
    cdef tuple sizes

    def __cinit__(self, list owners not None):
        self.dictionaries = [<dict>(<PyTypeObject *>x).tp_dict if isinstance(x, type) else x for x in owners]
        if not all([isinstance(dictionary, dict) for dictionary in self.dictionaries]):
            raise TypeError("a snapshot takes dictionaries and classes")
        self.items = [part for dictionary in self.dictionaries for item in dict.items(dictionary) for part in item]
        self.sizes = tuple([PyDict_Size(dictionary) for dictionary in self.dictionaries])

    def holds(self):
        cdef Py_ssize_t index, place, done = 0
        cdef PyObject *key
        cdef PyObject *value
        for index in range(len(self.dictionaries)):
            dictionary = self.dictionaries[index]
            if PyDict_Size(dictionary) != <Py_ssize_t>self.sizes[index]:
                return False
            place = 0
            while PyDict_Next(dictionary, &place, &key, &value):
                if key != PyList_GET_ITEM(self.items, done) or value != PyList_GET_ITEM(self.items, done + 1):
                    return False
                done += 2
        return True
