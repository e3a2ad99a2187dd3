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
    if status == MZ_BAD_TOKEN:
        raise ValueError("a token's id is outside the vocabulary")
    if status == MZ_BAD_STATE:
        raise ValueError("a state in the cache is not of the kind that its op needs")
    if status == MZ_OVERFLOW:
        raise CacheOverflow
    rank = host.awaited_rank
    if status == MZ_RANK_STOPPED:
        raise RankError(f"rank {rank} has stopped, so the model is incomplete; see its own output for the cause")
    if status == MZ_RANK_SILENT:
        raise RankError(f"rank {rank} did not answer within {host.timeout:g} s (MOEZOO_RANK_TIMEOUT)")
    if status == MZ_RANK_UNLIKE:
        raise RankError(f"rank {rank} has an input of another size; every rank must make the same calls")


@cython.final
@cython.auto_pickle(False)
cdef class Recording:
    """Calls to make again, on the same memory. It keeps that memory alive."""

    cdef bytearray calls
    cdef list held
    cdef object threads
    cdef Py_ssize_t last  # where the last call's header lies

    def __cinit__(self, threads):
        self.calls = bytearray()
        self.held = []
        self.threads = threads

    cdef add(self, const mz_isa *isa, any_op op, const void *call, size_t size, tuple held):
        """Projections of one input that follow each other, such as q, k and v, become one call."""
        cdef Header header = Header(op, size)
        cdef Header *last = <Header *>(<char *>self.calls + self.last)
        cdef mz_linear *previous
        if self.held and op == last.op == <any_op>isa.linear:
            previous = <mz_linear *>(<char *>self.calls + len(self.calls)) - 1
            previous.joined = can_join(previous, <const mz_linear *>call)
            if previous.joined:
                last.size += size
                self.calls += (<const char *>call)[:size]
                self.held.append(held)
                return
        self.last = len(self.calls)
        self.calls += (<char *>&header)[: sizeof(header)] + (<const char *>call)[:size]
        self.held.append(held)

    def play(self, widen=None):
        """If a store overflows, `widen` gets its batch's address, and the calls go on from that store.

        They cannot start again: other ranks may be waiting for the next sum.
        """
        cdef mz_process_host host
        cdef Playback playback = Playback(&host, self.calls, len(self.calls), MZ_OK)
        while True:
            host = open_host(self.threads())
            playback.status = MZ_OK
            with nogil:
                mz_with_team(&host, play_calls, &playback)
            if playback.status != MZ_OVERFLOW or widen is None:
                return close_host(&host, playback.status)
            close_host(&host, MZ_OK)
            widen(<size_t>(<mz_store *>(playback.calls + sizeof(Header))).batch)

    def profile(self):
        """Plays on one thread. Returns its seconds, and (tasks, seconds) for each part that threads could share."""
        cdef double[:, ::1] parts = numpy.empty((MOST_PARTS * len(self.held), 2))
        cdef Probe probe = Probe(open_host(1), &parts[0, 0], 0, len(parts))
        cdef Playback playback = Playback(&probe.host, self.calls, len(self.calls), MZ_OK)
        probe.host.base.run = run_timed
        cdef double start = mz_seconds()
        play_calls(&playback)
        seconds = mz_seconds() - start
        close_host(&probe.host, playback.status)
        return seconds, numpy.asarray(parts)[: probe.count]


cdef enum:
    MOST_PARTS = 16  # of a call


cdef struct Probe:
    mz_process_host host
    double *parts
    size_t count, room


cdef void run_timed(mz_host *host, mz_task *function, const void *job, size_t tasks) noexcept nogil:
    cdef Probe *probe = <Probe *>host
    cdef double start = mz_seconds()
    cdef size_t task
    for task in range(tasks):
        function(job, task, 0)
    if probe.count < probe.room:
        probe.parts[2 * probe.count] = tasks
        probe.parts[2 * probe.count + 1] = mz_seconds() - start
        probe.count += 1


cdef struct Playback:
    mz_process_host *host
    char *calls  # those that have not yet succeeded
    size_t size
    mz_status status


cdef void play_calls(void *context) noexcept nogil:
    cdef Playback *playback = <Playback *>context
    cdef Header *header
    while playback.size and not playback.host.stopped:
        header = <Header *>playback.calls
        playback.status = header.op(&playback.host.base, header + 1)
        if playback.status != MZ_OK:
            return
        playback.calls += sizeof(Header) + header.size
        playback.size -= sizeof(Header) + header.size


cdef bint can_join(const mz_linear *a, const mz_linear *b) noexcept:
    """With one format, or two packed ones, they read their input in one form, so joining them changes no bit."""
    alike = min(a.weight.format, MZ_INT8) == min(b.weight.format, MZ_INT8)
    if a.x != b.x or a.tokens != b.tokens or a.weight.cols != b.weight.cols or not alike:
        return False
    whole = a.head_rows == a.weight.rows and b.head_rows == b.weight.rows
    return whole and not (a.transposed or b.transposed or a.precise or b.precise)
