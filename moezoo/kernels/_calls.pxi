# Making checked calls: one at a time, or a recorded run of them.

ctypedef mz_status (*any_op)(mz_host *, const void *) noexcept nogil

cdef struct Header:  # of a call, whose arguments follow it in memory
    any_op op
    size_t size


cdef int run_signal_handlers() except -1 nogil:
    """So that Ctrl-C need not wait for a long op. The handler's exception stays set until the op has returned."""
    with gil:
        return PyErr_CheckSignals()


cdef int raise_if_set(int status) except -1:
    return status


cdef mz_process_host open_host(Py_ssize_t threads) except *:
    if not 1 <= threads <= MZ_MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {MZ_MAX_THREADS}, not {threads}")
    return mz_open_host(threads, run_signal_handlers)


cdef close_host(mz_process_host *host, mz_status status):
    mz_close_host(host)
    raise_if_set(-host.stopped)
    if status == MZ_NO_MEMORY:
        raise MemoryError("no memory for the kernels' scratch space; pass fewer tokens at a time")
    if status == MZ_BAD_EXPERT:
        raise ValueError("the router chose an expert id that the layer does not have")


@cython.final
@cython.auto_pickle(False)
cdef class Recording:
    """Calls to make any number of times, on the same memory. It keeps that memory alive."""

    cdef bytearray calls
    cdef list held
    cdef list cache_ends  # (offset in `calls`, value) of each argument that is the end of a cache
    cdef list states  # [offsets of a recurrence's old and new state, the address of its spare one]
    cdef object threads
    cdef readonly Py_ssize_t room  # free slots in the fullest cache

    def __cinit__(self, threads):
        self.calls, self.held, self.cache_ends, self.states = bytearray(), [], [], []
        self.threads, self.room = threads, LONGEST_AXIS

    cdef add(self, any_op op, const void *call, size_t size, tuple held):
        cdef Header header = Header(op, size)
        self.calls += (<char *>&header)[: sizeof(header)] + (<const char *>call)[:size]
        self.held.append(held)

    cdef Py_ssize_t offset_of(self, const void *call, size_t size, const void *field) noexcept:
        """`field` is in the call that was added last."""
        return len(self.calls) - size + (<const char *>field - <const char *>call)

    cdef alternate(self, const void *call, size_t size, const void *old, const void *new, Array spare):
        if spare.view.readonly:
            raise ValueError(f"{spare.name} must be writable")
        self.states.append([self.offset_of(call, size, old), self.offset_of(call, size, new), <size_t>spare.view.buf])
        self.held.append(spare)

    cdef follow(self, const void *call, size_t size, const size_t *end, Py_ssize_t capacity):
        self.cache_ends.append((self.offset_of(call, size, end), end[0]))
        self.room = min(self.room, capacity - <Py_ssize_t>end[0])

    def play(self, Py_ssize_t slots):
        """With every cache `slots` longer than it was in the recording."""
        if not 0 <= slots <= self.room:
            raise ValueError(f"the caches have room for 0 to {self.room} more slots, not {slots}")
        cdef char *start = self.calls
        cdef char *place = start
        cdef char *stop = start + len(self.calls)
        cdef Header *header
        cdef mz_status status = MZ_OK
        cdef Py_ssize_t offset, end, old, new
        for offset, end in self.cache_ends:
            (<size_t *>(start + offset))[0] = end + slots
        cdef mz_process_host host = open_host(self.threads())
        with nogil:
            while place < stop and status == MZ_OK and not host.stopped:
                header = <Header *>place
                status = header.op(&host.base, header + 1)
                place += sizeof(Header) + header.size
        for state in self.states:
            old, new, spare = state
            (<size_t *>(start + old))[0] = state[2] = (<size_t *>(start + new))[0]
            (<size_t *>(start + new))[0] = spare
        close_host(&host, status)
