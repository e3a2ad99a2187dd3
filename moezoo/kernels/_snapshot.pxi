# Before each replay: is the model still the one that was recorded? The last step has evicted all of it from the CPU's
# caches, so the time goes to waiting for memory, unless each object is asked for well before it is read.

cdef extern from *:
    void __builtin_prefetch(const void *address)

cdef enum:
    AHEAD = 8  # objects


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """The items of some dictionaries, or of classes', by identity; and where some tensors' values lie."""

    cdef list dictionaries, tensors
    cdef list items  # all the keys and values in turn; held, so that no address is used again
    cdef uint64_t[::1] sizes, identities, pointers, hints
    cdef object data_ptr

    def __cinit__(self, list owners not None, list tensors not None):
        self.dictionaries = [class_members(x) if isinstance(x, type) else x for x in owners]
        self.items = [part for dictionary in self.dictionaries for item in dict.items(dictionary) for part in item]
        self.sizes = numpy.array(list(map(dict.__len__, self.dictionaries)), "uint64")
        self.identities = numpy.array(list(map(id, self.items)), "uint64")
        self.tensors = tensors
        self.data_ptr = type(tensors[0]).data_ptr if tensors else None
        self.pointers = numpy.array([tensor.data_ptr() for tensor in tensors], "uint64")
        # Only for prefetching, which reads nothing and takes any address.
        hints = [[id(x), getattr(x, "_cdata", 0), getattr(x.untyped_storage(), "_cdata", 0)] for x in tensors]
        self.hints = numpy.array(hints + [[0, 0, 0]] * AHEAD, "uint64").ravel()

    def holds(self):
        return self.has_same_items() and self.has_same_pointers()

    cdef bint has_same_items(self) except -1:
        cdef Py_ssize_t index, place, done = 0, count = len(self.dictionaries)
        cdef PyObject *key
        cdef PyObject *value
        for index in range(count):
            if index + AHEAD < count:
                __builtin_prefetch(PyList_GetItem(self.dictionaries, index + AHEAD))
            dictionary = self.dictionaries[index]
            if <uint64_t>PyDict_Size(dictionary) != self.sizes[index]:
                return False
            place = 0
            while self.sizes[index] and PyDict_Next(dictionary, &place, &key, &value):
                if <uint64_t>key != self.identities[done] or <uint64_t>value != self.identities[done + 1]:
                    return False
                done += 2
        return True

    cdef bint has_same_pointers(self) except -1:
        cdef Py_ssize_t index, line
        cdef uint64_t *hints
        for index in range(len(self.tensors)):
            hints = &self.hints[3 * (index + AHEAD)]
            __builtin_prefetch(<char *>hints[0])
            __builtin_prefetch(<char *>hints[0] + 32)
            for line in range(4):
                __builtin_prefetch(<char *>hints[1] + 64 * line)
            __builtin_prefetch(<char *>hints[2])
            __builtin_prefetch(<char *>hints[2] + 64)
            if <uint64_t>self.data_ptr(self.tensors[index]) != self.pointers[index]:
                return False
        return True


cdef dict class_members(kind):
    """The dictionary behind the read-only view."""
    return gc.get_referents(vars(kind))[0]
