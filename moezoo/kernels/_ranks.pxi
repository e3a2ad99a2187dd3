# The memory through which the ranks of one host add up their results.


def shared_bytes(int ranks):
    return mz_shared_bytes(ranks)


@cython.final
@cython.auto_pickle(False)
cdef class SharedMemory:
    """A mapping of a file of zeros, in which each rank has locked the byte with its own number."""

    cdef mz_ranks c
    cdef Array memory
    cdef object file

    def __cinit__(self, memory, file, int rank, int ranks, double timeout):
        self.memory, self.file = array(memory, "memory", "B"), file
        if not 0 <= rank < ranks or self.memory.view.readonly or <size_t>self.memory.view.len != mz_shared_bytes(ranks):
            raise ValueError(f"this memory does not suit rank {rank} of {ranks}")
        self.c = mz_ranks(rank, ranks, file.fileno(), timeout, self.memory.view.buf)
