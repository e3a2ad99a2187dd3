# cython: language_level=3
"""The boundary to the C kernels: check the arguments, release the GIL, make one call. Arrays are NumPy's."""

cimport cython
from cpython.buffer cimport (
    PyBUF_RECORDS_RO, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.string cimport memset

import numpy

include "_arguments.pxi"
include "_calls.pxi"

cdef object empty = numpy.empty, zeros = numpy.zeros, float32 = numpy.dtype("float32"), int64 = numpy.dtype("int64")


def usable_isas():
    """The instruction sets that this machine can run, slowest first."""
    names = []
    while mz_usable_isa(len(names)):
        names.append(mz_usable_isa(len(names)).name.decode())
    return names


cdef Array output(tuple shape):
    return array(empty(shape, float32), "out", FLOAT32)


@cython.final
@cython.auto_pickle(False)
cdef class Ops:
    """The ops of one instruction set. `threads` is called before each op, for the number to use."""

    cdef const mz_isa *isa
    cdef object threads
    cdef bint exact
    cdef Recording recording

    def __cinit__(self, str isa, bint exact, threads):
        names = usable_isas()
        if isa not in names:
            raise ValueError(f"this machine cannot run {isa!r} kernels; it can run {', '.join(names)}")
        self.isa, self.exact, self.threads = mz_usable_isa(names.index(isa)), exact, threads

    def start_recording(self):
        """From now on a call is only noted: its result is not filled in until the recording is played."""
        self.recording = Recording(self.threads)

    def take_recording(self):
        """The calls since the last time, or None if there were none. Recording goes on."""
        if self.recording is None or not self.recording.held:
            return None
        finished, self.recording = self.recording, Recording(self.threads)
        return finished

    cdef run(self, any_op op, const void *call, size_t size, Array out, tuple used):
        """`used` has every other object that the call points into."""
        cdef mz_process_host host
        cdef mz_status status
        if out.view.len and self.recording is not None:
            self.recording.add(op, call, size, (out, used))
        elif out.view.len:
            host = open_host(self.threads())
            with nogil:
                status = op(&host.base, call)
            close_host(&host, status)
        return <object>out.view.obj

    def linear(self, x, Matrix weight not None, Py_ssize_t index=0, bint precise=False):
        """x [..., cols] -> [..., rows], with the index-th matrix of the stack."""
        cdef Array inputs = array(x, "x", FLOAT32)
        cdef mz_linear call = linear_call(weight, index, 1, 0, weight.c.rows)
        call.tokens, call.precise = inputs.rows_of(weight.c.cols), precise
        cdef Array out = output(inputs.shape()[:-1] + (weight.c.rows,))
        call.exact, call.x, call.out = self.exact, inputs.floats(), out.floats()
        return self.run(<any_op>self.isa.linear, &call, sizeof(call), out, (inputs, weight))

    def project_heads(self, x, tuple weights not None, Py_ssize_t width):
        """Three projections of x [..., cols] in one pass, each split into heads: [..., heads, width]."""
        cdef Array inputs = array(x, "x", FLOAT32), out = None
        cdef mz_linear calls[3]
        cdef Matrix weight
        if len(weights) != 3 or None in weights or width < 1:
            raise ValueError("project_heads takes three matrices and a positive width")
        outputs, leading = [], inputs.shape()[:-1]
        for i in range(3):
            weight = weights[i]
            if weight.c.rows % width:
                raise ValueError(f"{weight.c.rows} rows do not divide into heads of {width}")
            calls[i] = linear_call(weight, 0, 1, 0, weight.c.rows)
            out = output(leading + (weight.c.rows // width, width))
            calls[i].tokens, calls[i].exact = inputs.rows_of(weight.c.cols), self.exact
            calls[i].x, calls[i].out, calls[i].joined = inputs.floats(), out.floats(), i < 2
            outputs.append(out)
        self.run(<any_op>self.isa.linear, calls, sizeof(calls), out, (inputs, weights, outputs))
        return [<object>(<Array>part).view.obj for part in outputs]

    def head_linear(self, x, Matrix weight not None, Py_ssize_t start, Py_ssize_t stop, bint transposed):
        """x [..., heads, cols] -> [..., heads, stop - start], or the reverse: each head has its share of the rows."""
        cdef Array inputs = array(x, "x", FLOAT32)
        cdef mz_linear call = linear_call(weight, 0, inputs.size(-2), start, stop)
        call.tokens = inputs.rows_of(call.head_rows if transposed else weight.c.cols) // call.heads
        cdef Array out = output(inputs.shape()[:-1] + (weight.c.cols if transposed else call.head_rows,))
        call.exact, call.transposed = self.exact, transposed
        call.x, call.out = inputs.floats(), out.floats()
        return self.run(<any_op>self.isa.linear, &call, sizeof(call), out, (inputs, weight))

    def experts(self, x, ids, weights, Matrix gate not None, Matrix up not None, Matrix down not None, activation):
        """x [..., hidden], ids and weights [..., top_k] -> [..., hidden]."""
        cdef Array inputs = array(x, "x", FLOAT32), given = array(ids, "ids", INT64)
        cdef mz_experts call
        shapes = [(m.count, m.c.rows, m.c.cols) for m in (gate, up)] + [(down.count, down.c.cols, down.c.rows)]
        if not shapes[0] == shapes[1] == shapes[2]:
            raise ValueError(f"gate, up and transposed down must have one shape, not {shapes}")
        call.tokens, call.top_k = inputs.rows_of(gate.c.cols), given.size(-1)
        given.expect(inputs.shape()[:-1] + (call.top_k,))
        cdef Array shares = array(weights, "weights", FLOAT32).expect(given.shape())
        call.ids = <int64_t *>given.view.buf
        for i in range(call.tokens * call.top_k if self.recording is None else 0):  # the op checks too, but names none
            if not 0 <= call.ids[i] < gate.count:
                raise ValueError(f"expert id {call.ids[i]} is outside 0 to {gate.count - 1}")
        cdef Array out = output(inputs.shape())
        call.gate, call.up, call.down, call.experts, call.exact = gate.c, up.c, down.c, gate.count, self.exact
        call.activation.gate_scale, call.activation.alpha, call.activation.limit, call.activation.up_offset = activation
        call.x, call.weights, call.out = inputs.floats(), shares.floats(), out.floats()
        return self.run(<any_op>self.isa.experts, &call, sizeof(call), out, (inputs, given, shares, gate, up, down))

    def mlp(self, x, Matrix gate not None, Matrix up not None, Matrix down not None, activation):
        """One expert that every token chooses."""
        choices = array(x, "x", FLOAT32).shape()[:-1] + (1,)
        return self.experts(x, zeros(choices, int64), zeros(choices, float32) + 1, gate, up, down, activation)

    def rms_norm(self, x, weight, float eps):
        cdef Array inputs = array(x, "x", FLOAT32), out = output(inputs.shape())
        cdef Array gains = array(weight, "weight", FLOAT32).expect((inputs.size(-1),))
        cdef mz_rms_norm call
        call.width, call.rows, call.eps = inputs.size(-1), inputs.rows_of(inputs.size(-1)), eps
        call.x, call.weight, call.out = inputs.floats(), gains.floats(), out.floats()
        return self.run(<any_op>self.isa.rms_norm, &call, sizeof(call), out, (inputs, gains))

    def combine(self, x, gain=1, offset=0, str function="identity", float low=-INFINITY, float high=INFINITY, into=None):
        """clamp(function(x), low, high) * gain + offset, shaped like x. All may be views, `into` too."""
        cdef Array inputs = operand(x, "x"), gains = operand(gain, "gain"), offsets = operand(offset, "offset")
        cdef Array out = output(inputs.shape()) if into is None else operand(into, "into").expect(inputs.shape())
        cdef mz_combine call
        if function not in FUNCTIONS or out.view.readonly:
            raise ValueError(f"combine takes a function of {', '.join(FUNCTIONS)}, and a writable `into`")
        call.sizes = ((1, 1, 1) + inputs.shape())[-4:]
        call.function, call.low, call.high = FUNCTIONS[function], low, high
        call.x, call.gain = broadcast(inputs, call.sizes), broadcast(gains, call.sizes)
        call.offset, call.out = broadcast(offsets, call.sizes), broadcast(out, call.sizes)
        return self.run(<any_op>self.isa.combine, &call, sizeof(call), out, (inputs, gains, offsets))

    def rope(self, x, cos, sin, bint interleaved):
        """x [batch, tokens, heads, width], cos and sin [batch, tokens, pairs]."""
        cdef Array inputs = array(x, "x", FLOAT32), out = output(inputs.shape())
        cdef mz_heads heads
        memset(&heads, 0, sizeof(heads))  # `out` seen as [batch, heads, tokens, width]
        heads.first.data, heads.first.rows, heads.first.cols = <uint8_t *>out.view.buf, out.size(1), out.size(3)
        heads.first.format, heads.first.data_step = MZ_FLOAT32, out.size(3) * sizeof(float)
        heads.first.row_bytes = out.size(2) * heads.first.data_step
        heads.batch_step = out.size(1) * heads.first.row_bytes
        self.turn_into(inputs, Rotation((cos, sin, interleaved)), heads, out, False)
        return <object>out.view.obj

    def store(self, x, rotation, cache, Py_ssize_t end):
        """RoPE and the cache write: x [batch, tokens, heads, width] goes to the slots just before `end`.

        `rotation` is (cos, sin, interleaved) or None."""
        cdef Array new = array(x, "x", FLOAT32), slots = array(cache, "cache", "fe", strided=True)
        cdef Rotation turn = None if rotation is None else Rotation(rotation)
        self.turn_into(new, turn, cache_ending_with(slots, new, end), slots, True)

    cdef turn_into(self, Array x, Rotation rotation, mz_heads out, Array holder, bint is_cache):
        cdef mz_rope call
        call.batch, call.tokens, call.heads, call.pairs = x.size(0), x.size(1), x.size(2), 0
        x.expect((call.batch, call.tokens, call.heads, out.first.cols))
        call.x, call.out = x.floats(), out
        if rotation is not None:
            call.pairs, call.interleaved = rotation.cos.size(2), rotation.interleaved
            rotation.cos.expect((call.batch, call.tokens, call.pairs))
            call.cos, call.sin = rotation.cos.floats(), rotation.sin.floats()
        if 2 * call.pairs > out.first.cols:
            raise ValueError(f"cannot turn {call.pairs} pairs in a head of {out.first.cols} channels")
        self.run(<any_op>self.isa.rope, &call, sizeof(call), x, (rotation, holder))
        if is_cache and x.view.len and self.recording is not None:
            self.recording.follow(&call, sizeof(call), &call.out.first.rows, holder.size(2))

    def route(self, logits, selection_bias, Py_ssize_t top_k, bint sigmoid, bint normalize, float scale,
              Py_ssize_t groups, Py_ssize_t top_groups):
        """logits [..., experts] -> ids and weights [..., top_k]."""
        cdef Array inputs = array(logits, "logits", FLOAT32)
        cdef Py_ssize_t experts = inputs.size(-1)
        cdef Array bias = optional(selection_bias, "selection_bias", FLOAT32, (experts,))
        if not 1 <= top_groups <= groups or experts % groups or (top_groups < groups and experts < 2 * groups):
            raise ValueError(f"cannot keep {top_groups} of {groups} groups of {experts} experts")
        if not 1 <= top_k <= experts // groups * top_groups:
            raise ValueError(f"cannot choose {top_k} of {experts // groups * top_groups} experts")
        cdef Array weights = output(inputs.shape()[:-1] + (top_k,))
        cdef Array ids = array(empty(weights.shape(), int64), "ids", INT64)
        cdef mz_route call
        call.tokens, call.experts, call.top_k = inputs.rows_of(experts), experts, top_k
        call.groups, call.top_groups = groups, top_groups
        call.sigmoid, call.normalize, call.scale = sigmoid, normalize, scale
        call.logits, call.selection_bias = inputs.floats(), bias.floats()
        call.ids, call.weights = <int64_t *>ids.view.buf, weights.floats()
        return <object>ids.view.obj, self.run(<any_op>self.isa.route, &call, sizeof(call), weights, (inputs, bias, ids))

    def attention(self, queries, keys, values, float scale, mask=None, sinks=None, window=None, length=None):
        """queries [batch, tokens, heads, width], keys and values [batch, kv_heads, keys, width], mask [batch, keys].

        With `length`, keys and values are caches, and only that many of their slots count."""
        cdef Array q = array(queries, "queries", FLOAT32)
        cdef Array k = array(keys, "keys", "fe", strided=True), v = array(values, "values", "fe", strided=True)
        cdef Py_ssize_t end = k.size(2) if length is None else length
        cdef mz_attention call
        call.keys, call.values = heads_of(k, end), heads_of(v, end)
        call.batch, call.kv_heads, call.tokens, call.heads = k.size(0), k.size(1), q.size(1), q.size(2)
        q.expect((call.batch, call.tokens, call.heads, k.size(3)))
        v.expect((k.size(0), k.size(1), k.size(2), v.size(3)))
        if call.heads % call.kv_heads or q.size(1) > end:
            raise ValueError(f"queries of shape {q.shape()} do not fit {end} keys of shape {k.shape()}")
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        cdef Array real = optional(mask, "mask", "?", (call.batch, k.size(2)))
        cdef Array sink_logits = optional(sinks, "sinks", FLOAT32, (call.heads,))
        cdef Array out = output(q.shape()[:3] + (v.size(3),))
        call.window, call.scale = min(window or LONGEST_AXIS, LONGEST_AXIS), scale
        call.queries, call.out = q.floats(), out.floats()
        call.mask, call.mask_step, call.sinks = <uint8_t *>real.view.buf, k.size(2), sink_logits.floats()
        self.run(<any_op>self.isa.attention, &call, sizeof(call), out, (q, k, v, real, sink_logits))
        if out.view.len and length is not None and self.recording is not None:
            self.recording.follow(&call, sizeof(call), &call.keys.first.rows, k.size(2))
            self.recording.follow(&call, sizeof(call), &call.values.first.rows, k.size(2))
        return <object>out.view.obj

    def convolution(self, x, weight, bias, span=None):
        """x [batch, taps - 1 + tokens, channels], weight [channels, 1, taps] -> [batch, tokens, channels].

        With `span`, x is a cache, and those are the start and the end of the slots to read."""
        cdef Array inputs = array(x, "x", FLOAT32), taps = array(weight, "weight", FLOAT32)
        cdef mz_convolution call
        call.batch, call.channels, call.taps = inputs.size(0), inputs.size(2), taps.size(2)
        inputs.expect((call.batch, inputs.size(1), call.channels))
        taps.expect((call.channels, 1, call.taps))
        cdef Py_ssize_t start, end
        start, end = (0, inputs.size(1)) if span is None else span
        if not (0 <= start <= end <= inputs.size(1) and 1 <= taps.size(2) <= min(MZ_MAX_TAPS, end - start)):
            raise ValueError(f"cannot apply {call.taps} taps to inputs {start} to {end}; at most {MZ_MAX_TAPS} work")
        call.tokens, call.slots, call.end = end - start - call.taps + 1, inputs.size(1), end
        cdef Array offsets = optional(bias, "bias", FLOAT32, (call.channels,))
        cdef Array out = output((call.batch, call.tokens, call.channels))
        call.x, call.weight, call.bias, call.out = inputs.floats(), taps.floats(), offsets.floats(), out.floats()
        self.run(<any_op>self.isa.convolution, &call, sizeof(call), out, (inputs, taps, offsets))
        if out.view.len and span is not None and self.recording is not None:
            self.recording.follow(&call, sizeof(call), &call.end, call.slots)
        return <object>out.view.obj

    def mamba(self, state, x, log_decay, B, C, spare=None):
        """The shapes are those of `layers.mamba.mamba_scan`. Returns the outputs and a new state.

        With `spare`, each later play of a recording reads the last one's state, and writes to the other array."""
        cdef Array inputs = array(x, "x", FLOAT32), writes = array(B, "B", FLOAT32)
        b, t, g, h, p = [inputs.size(axis) for axis in range(5)]
        n = writes.size(3)
        inputs.expect((b, t, g, h, p))
        cdef Array reads = array(C, "C", FLOAT32).expect(writes.expect((b, t, g, n)).shape())
        cdef Array decays = array(log_decay, "log_decay", FLOAT32).expect((b, t, g, h))
        cdef Array old = array(state, "state", FLOAT32).expect((b, g, h, p, n))
        cdef Array out = output(inputs.shape()), new = output(old.shape())
        cdef mz_mamba call
        call.batch, call.tokens, call.groups, call.heads, call.width, call.size = b, t, g, g * h, p, n
        call.state, call.x, call.log_decay = old.floats(), inputs.floats(), decays.floats()
        call.B, call.C, call.out, call.new_state = writes.floats(), reads.floats(), out.floats(), new.floats()
        self.run(<any_op>self.isa.mamba, &call, sizeof(call), out, (old, inputs, decays, writes, reads, new))
        if out.view.len and spare is not None and self.recording is not None:
            other = array(spare, "spare", FLOAT32).expect(old.shape())
            self.recording.alternate(&call, sizeof(call), &call.state, &call.new_state, other)
        return <object>out.view.obj, <object>new.view.obj if out.view.len else state

    def delta(self, state, q, k, v, decay, beta):
        """The shapes are those of `layers.delta_attention.delta_scan`. Returns the outputs and a new state."""
        cdef Array queries = array(q, "q", FLOAT32), values = array(v, "v", FLOAT32)
        b, t, h, key_width = [queries.size(axis) for axis in range(4)]
        value_width = values.size(3)
        queries.expect((b, t, h, key_width))
        values.expect((b, t, h, value_width))
        cdef Array keys = array(k, "k", FLOAT32).expect(queries.shape())
        cdef Array decays = array(decay, "decay", FLOAT32).expect(queries.shape())
        cdef Array rates = array(beta, "beta", FLOAT32).expect((b, t, h))
        cdef Array old = array(state, "state", FLOAT32).expect((b, h, key_width, value_width))
        cdef Array out = output(values.shape()), new = output(old.shape())
        cdef mz_delta call
        call.batch, call.tokens, call.heads, call.key_width, call.value_width = b, t, h, key_width, value_width
        call.state, call.q, call.k, call.v = old.floats(), queries.floats(), keys.floats(), values.floats()
        call.decay, call.beta, call.out, call.new_state = decays.floats(), rates.floats(), out.floats(), new.floats()
        self.run(<any_op>self.isa.delta, &call, sizeof(call), out, (old, queries, keys, values, decays, rates, new))
        return <object>out.view.obj, <object>new.view.obj if out.view.len else state

    def chances(self, scores, Py_ssize_t block, float best, float sharpness, float floor):
        """scores [vocabulary] -> [blocks], as in `engine.sampling.chances`."""
        cdef Array inputs = array(scores, "scores", FLOAT32)
        cdef Py_ssize_t count = inputs.expect((inputs.size(0),)).size(0)
        if not 1 <= block <= LONGEST_AXIS:
            raise ValueError(f"cannot sum blocks of {block} scores")
        cdef Array out = output((ceil_div(count, block),))
        cdef mz_chances call = mz_chances(count, block, best, sharpness, floor, inputs.floats(), out.floats())
        return self.run(<any_op>self.isa.chances, &call, sizeof(call), out, (inputs,))

    def read_memory(self, memory):
        """For timing: each thread reads its share of the bytes as one stream."""
        cdef Array source = array(memory, "memory", "B"), out = output((MZ_MAX_THREADS,))
        cdef uint8_t *start = <uint8_t *>source.view.buf
        cdef mz_limit call = mz_limit(MZ_LIMIT_READ, source.view.len, MZ_MAX_THREADS, start, out.floats())
        self.run(<any_op>self.isa.limit, &call, sizeof(call), out, (source,))

    def multiply_add(self, size_t count, bint int8):
        """For timing: `count` multiply-adds on registers, in float32 or in int8 with 32-bit sums."""
        cdef Array out = output((MZ_MAX_THREADS,))
        cdef mz_limit_kind kind = MZ_LIMIT_INT8 if int8 else MZ_LIMIT_FLOAT
        cdef mz_limit call = mz_limit(kind, count, MZ_MAX_THREADS, NULL, out.floats())
        self.run(<any_op>self.isa.limit, &call, sizeof(call), out, ())


cdef mz_linear linear_call(
    Matrix weight, Py_ssize_t index, Py_ssize_t heads, Py_ssize_t start, Py_ssize_t stop
) except *:
    cdef mz_linear call
    cdef Py_ssize_t rows = weight.c.rows
    if not 0 <= index < weight.count:
        raise ValueError(f"matrix {index} is outside 0 to {weight.count - 1}")
    if heads < 1 or rows % heads or not 0 <= start < stop <= rows // heads:
        raise ValueError(f"cannot take rows {start} to {stop} of each of {heads} heads from {rows} rows")
    call.weight, call.transposed, call.precise, call.joined = weight.c, False, False, False
    call.heads, call.first_row, call.head_rows, call.head_step = heads, start, stop - start, rows // heads
    call.weight.data += index * weight.c.data_step
    if call.weight.scales:
        call.weight.scales += index * weight.c.scale_step
    if call.weight.zeros:
        call.weight.zeros += index * weight.c.zero_step
    if call.weight.bias:
        call.weight.bias += index * rows
    return call
