# Before each replay: is the model still the one that was recorded? The last step has evicted all of it from the CPU's
# caches, so the time goes to waiting for memory, unless each object is asked for well before it is read.

cdef extern from *:
    """
    /* In Python 3.11 alone, every change of a dictionary gives it a new tag, which is its fourth word. */
    #define HAS_TAGS (Py_Version >> 16 == 0x030B && sizeof(void *) == 8)
    #define TAG_OF(dictionary) (HAS_TAGS ? ((uint64_t *)(dictionary))[3] : 0)
    #define IS_UNCHANGED(dictionary, tag) (HAS_TAGS && TAG_OF(dictionary) == (tag))
    """
    bint IS_UNCHANGED(PyObject *dictionary, uint64_t tag)
    uint64_t TAG_OF(PyObject *dictionary)
    void __builtin_prefetch(const void *address)

cdef enum:
    AHEAD = 16  # dictionaries, or regions


@cython.final
@cython.auto_pickle(False)
cdef class Snapshot:
    """The items of some dictionaries, or of classes', by identity."""

    cdef list dictionaries
    cdef list items  # for each dictionary, its keys and values in turn; held, so that no address is used again
    cdef uint64_t[::1] addresses, tags

    def __cinit__(self, list owners not None):
        self.dictionaries = [class_members(x) if isinstance(x, type) else x for x in owners]
        self.items = [[part for item in dict.items(dictionary) for part in item] for dictionary in self.dictionaries]
        self.addresses = numpy.array(list(map(id, self.dictionaries)), "uint64")
        self.tags = numpy.array([TAG_OF(<PyObject *>dictionary) for dictionary in self.dictionaries], "uint64")

    def holds(self):
        cdef Py_ssize_t index, count = len(self.dictionaries)
        for index in range(count):
            if index + AHEAD < count:
                __builtin_prefetch(<char *>self.addresses[index + AHEAD] + 24)
            if IS_UNCHANGED(<PyObject *>self.addresses[index], self.tags[index]):
                continue
            if not has_items(self.dictionaries[index], self.items[index]):
                return False
        return True


@cython.final
@cython.auto_pickle(False)
@cython.boundscheck(False)
@cython.wraparound(False)
cdef class Image:
    """A copy of some regions of memory, each given as (address, words, a value that is among those words).

    They are compared in order, up to the first difference. So a region is safe to read if an earlier one points to it.
    If a value is missing, the objects are not laid out as the caller thought, and the image never matches.
    """

    cdef uint64_t[:, ::1] regions
    cdef uint64_t[::1] words
    cdef readonly bint is_usable

    def __cinit__(self, list regions not None):
        cdef uint64_t address, count, value
        copies = []
        self.is_usable = True
        for address, count, value in regions:
            words = [(<uint64_t *>address)[i] for i in range(count)]
            self.is_usable &= value in words
            copies += words
        self.regions = numpy.array(regions, "uint64")
        self.words = numpy.array(copies, "uint64")

    def matches(self):
        cdef Py_ssize_t index, ahead, count = self.regions.shape[0]
        cdef uint64_t word, difference
        cdef uint64_t *copy = &self.words[0]
        cdef uint64_t *region
        for index in range(count if self.is_usable else 0):
            ahead = min(index + AHEAD, count - 1)
            for word in range(0, self.regions[ahead, 1] + 7, 8):
                __builtin_prefetch(<uint64_t *>self.regions[ahead, 0] + min(word, self.regions[ahead, 1] - 1))
            region = <uint64_t *>self.regions[index, 0]
            difference = 0
            for word in range(self.regions[index, 1]):
                difference |= region[word] ^ copy[word]
            if difference:
                return False
            copy += self.regions[index, 1]
        return self.is_usable


cdef dict class_members(kind):
    """The dictionary behind the read-only view."""
    return gc.get_referents(vars(kind))[0]


cdef bint has_items(object dictionary, list items) except -1:
    cdef Py_ssize_t place = 0, done = 0
    cdef PyObject *key
    cdef PyObject *value
    if 2 * PyDict_Size(dictionary) != len(items):
        return False
    while PyDict_Next(dictionary, &place, &key, &value):
        if key != PyList_GetItem(items, done) or value != PyList_GetItem(items, done + 1):
            return False
        done += 2
    return True
