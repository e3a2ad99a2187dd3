# Before each replay: is the model still the one that was recorded? The last step has evicted all of it from the CPU's
# caches, so the time goes to waiting for memory, unless each object is asked for well before it is read.

cdef extern from *:
    void __builtin_prefetch(const void *address)

cdef enum:
    AHEAD = 8  # objects


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """The items of some dictionaries, or of classes', by identity; and where some tensors lie, and in what form."""

    cdef list dictionaries, tensors
    cdef list items  # all the keys and values in turn; held, so that no address is used again
    cdef uint64_t[::1] sizes, addresses
    cdef list facts

    def __cinit__(self, list owners not None, list tensors not None):
        self.dictionaries = [class_members(x) if isinstance(x, type) else x for x in owners]
        self.items = [part for dictionary in self.dictionaries for item in dict.items(dictionary) for part in item]
        self.sizes = numpy.array(list(map(dict.__len__, self.dictionaries)), "uint64")
        self.addresses = numpy.array(list(map(id, self.items)), "uint64")
        self.tensors = tensors
        self.facts = self.tensor_facts()

    def holds(self):
        return self.has_same_items() and self.tensor_facts() == self.facts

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
                if <uint64_t>key != self.addresses[done] or <uint64_t>value != self.addresses[done + 1]:
                    return False
                done += 2
        return True

    cdef list tensor_facts(self):
        """What `weight.data = other` or `share_memory_()` can change while every dictionary stays the same."""
        cdef Py_ssize_t index, count = len(self.tensors)
        facts = []
        for index in range(count):
            if index + AHEAD < count:
                __builtin_prefetch(PyList_GetItem(self.tensors, index + AHEAD))
            tensor = self.tensors[index]
            facts += tensor.data_ptr(), tensor.nbytes, tensor.is_contiguous(), tensor.dtype
        return facts


cdef dict class_members(kind):
    """The dictionary behind the read-only view."""
    return gc.get_referents(vars(kind))[0]
