# The states of the sequences in a pass, checked and laid out for the kernels.

@cython.final
@cython.auto_pickle(False)
cdef class Memory:
    """One sequence's state in one layer. `data` is [heads, capacity, width], from position `first` on.
    In int8 its rows are blocks (ops/blocks.py), and longer than the width by their scales.

    With `lengths` it is instead two recurrent states, each of which has read that many tokens. A pass reads one and
    writes the other, so an interrupted pass spoils nothing.
    """

    cdef Array held, counts
    cdef tuple shape  # of a token's vectors, or of a recurrent state
    cdef Py_ssize_t first, width
    cdef readonly object data, lengths

    def __cinit__(self, data, Py_ssize_t first=0, lengths=None):
        self.data, self.first, self.lengths = data, first, lengths
        self.held = array(data, "state", "feb" if lengths is None else FLOAT32)
        self.counts = optional(lengths, "lengths", INT64, (2,))
        if lengths is None:
            self.held.expect((self.held.size(0), self.held.size(1), self.held.size(2)))
            self.width = self.held.size(2)
            if self.held.view.itemsize == 1:
                if self.width % MZ_BLOCK_BYTES in (1, 2):
                    raise ValueError(f"a state's row of {self.width} bytes ends in a block with no values")
                self.width -= 2 * ceil_div(self.width, MZ_BLOCK_BYTES)
            self.shape = self.held.size(0), self.width
        else:
            self.shape = self.held.shape()[1:]
            self.held.expect((2,) + self.shape)
        if self.held.view.readonly or self.counts.view.readonly or first < 0:
            raise ValueError("a state must be writable, and start at a position from 0 up")

    cdef bint describe(self, mz_sequence *sequence, Py_ssize_t rate) noexcept:
        """Fills in the addresses, unless the pass does not fit."""
        cdef Py_buffer *view = &self.held.view
        cdef Py_ssize_t past = sequence.past, end = past + sequence.count
        cdef int64_t *lengths = <int64_t *>self.counts.view.buf
        cdef int old
        if lengths:
            old = lengths[1] == past
            if lengths[old] != past:
                return False
            lengths[1 - old] = end
            sequence.state = self.held.floats() + old * (view.len // 8)
            sequence.new_state = self.held.floats() + (1 - old) * (view.len // 8)
            return True
        past, end = past // rate, end // rate
        sequence.first = self.first
        sequence.held.format = MZ_FLOAT32 if view.itemsize == 4 else MZ_FLOAT16 if view.itemsize == 2 else MZ_BLOCKS
        sequence.held.data = <uint8_t *>view.buf
        sequence.held.rows, sequence.held.cols = end - self.first, self.width
        sequence.held.row_bytes = view.shape[2] * view.itemsize
        sequence.held.data_step = view.shape[1] * sequence.held.row_bytes
        return self.first <= past and end - self.first <= view.shape[1]


@cython.final
@cython.auto_pickle(False)
cdef class Batch:
    """One state of each sequence in a pass of `tokens` tokens. Calls point here, and `bind` says which sequences.

    With a `rate`, a state has a row for each finished run of so many tokens.
    """

    cdef mz_batch c
    cdef list held
    cdef bint recurrent
    cdef readonly Py_ssize_t tokens
    cdef readonly tuple shape  # as in Memory

    def __cinit__(self, Py_ssize_t tokens, tuple shape not None, bint recurrent, Py_ssize_t rate=1):
        if not 0 <= tokens <= LONGEST_AXIS or min(shape) < 1 or not (recurrent or len(shape) == 2):
            raise ValueError(f"there is no state of shape {shape} for {tokens} tokens")
        if not 1 <= rate <= (1 if recurrent else LONGEST_AXIS):
            raise ValueError(f"this state cannot have a row for each {rate} tokens")
        self.tokens, self.shape, self.recurrent, self.c.rate = tokens, shape, recurrent, rate

    def __dealloc__(self):
        PyMem_Free(self.c.sequences)

    @property
    def address(self):
        """By which a recorded call knows it."""
        return <size_t>&self.c

    cdef expect(self, tuple shape, bint recurrent):
        if self.shape != shape or self.recurrent != recurrent:
            raise ValueError(f"the state has shape {self.shape}, expected {shape}")

    cdef expect_every_token(self):
        if self.c.rate != 1:
            raise ValueError(f"the state has a row for each {self.c.rate} tokens, but this op needs one for each")

    cdef Py_ssize_t heads(self) except -1:
        self.expect(self.shape, recurrent=False)
        return self.shape[0]

    cdef Py_ssize_t width(self) except -1:
        self.expect(self.shape, recurrent=False)
        return self.shape[1]

    cpdef bint bind(self, list spans, list rows) except -1:
        """Each span starts (count, past, padding), and each row has a `memory`. False if one is absent or too small."""
        cdef Py_ssize_t count, past, padding, bound = 0, start = 0
        cdef Memory memory
        self.release()
        if len(rows) != len(spans):
            return False
        cdef mz_sequence *sequences = <mz_sequence *>PyMem_Realloc(self.c.sequences, len(rows) * sizeof(mz_sequence))
        if not sequences:
            raise MemoryError
        self.c.sequences = <mz_sequence *>memset(sequences, 0, len(rows) * sizeof(mz_sequence))
        held = []
        for index in range(len(rows)):
            count, past, padding = spans[index][:3]
            if min(count, past, padding) < 0 or max(count, past, padding) > LONGEST_AXIS:
                raise ValueError(f"no sequence has {count} new tokens after {past}, and {padding} of padding")
            if not count:
                continue
            memory = rows[index].memory
            if memory is None:
                return False
            self.expect(memory.shape, recurrent=memory.lengths is not None)
            sequences[bound].start, sequences[bound].count = start, count
            sequences[bound].past, sequences[bound].padding = past, padding
            if not memory.describe(sequences + bound, self.c.rate):
                return False
            held.append(memory)
            bound += 1
            start += count
        if start != self.tokens:
            raise ValueError(f"the sequences have {start} new tokens, but the pass has {self.tokens}")
        self.c.count, self.c.tokens, self.held = bound, start, held
        return True

    cpdef release(self):
        """Until the next `bind`, calls do nothing."""
        self.c.count = self.c.tokens = 0
        self.held = None


def bind_all(list batches not None, list spans not None, list rows not None):
    cdef Batch batch
    for batch, its_rows in zip(batches, rows, strict=True):
        if not batch.bind(spans, its_rows):
            return False
    return True


def release_all(list batches not None):
    cdef Batch batch
    for batch in batches:
        batch.release()
