# cython: language_level=3
"""The boundary to the C kernels: check the arguments, release the GIL, make one call. Arrays are NumPy's."""

cimport cython
from cpython.buffer cimport (
    PyBUF_RECORDS_RO, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer,
)
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GetItem
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.math cimport INFINITY
from libc.string cimport memset

import gc

import numpy

from moezoo.errors import CacheOverflow, RankError

include "_arguments.pxi"
include "_calls.pxi"
include "_packing.pxi"
include "_ranks.pxi"
include "_sequences.pxi"
include "_snapshot.pxi"

cdef object empty = numpy.empty, zeros = numpy.zeros, float32 = numpy.dtype("float32"), int64 = numpy.dtype("int64")


def present_isas():
    """The instruction sets that this CPU has, slowest first."""
    names = []
    while mz_usable_isa(len(names)):
        names.append(mz_usable_isa(len(names)).name.decode())
    return names


def request_tiles():
    return bool(mz_request_tiles())


def usable_isas():
    """Less any that the system refuses."""
    return [name for name in present_isas() if name != "amx" or request_tiles()]


def borrow_threads(size_t parallel_for):
    """Takes the address of torch_parallel_for, or 0. Returns whether this build uses it."""
    return bool(mz_borrow_threads(<mz_parallel_for *>parallel_for))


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
        self.isa, self.exact, self.threads = mz_usable_isa(present_isas().index(isa)), exact, threads

    def start_recording(self):
        """From now on each call is also noted."""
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
        if out.view.len:
            host = open_host(self.threads())
            with nogil:
                status = op(&host.base, call)
            close_host(&host, status)
            if self.recording is not None:
                self.recording.add(self.isa, op, call, size, (out, used))
        return <object>out.view.obj

    def linear(self, x, Matrix weight not None, Py_ssize_t index=0, bint precise=False):
        """x [..., cols] -> [..., rows], with the index-th matrix of the stack."""
        cdef Array inputs = array(x, "x", FLOAT32)
        cdef mz_linear call = linear_call(weight, index, 1, 0, weight.c.rows)
        call.tokens, call.precise = inputs.rows_of(weight.c.cols), precise
        cdef Array out = output(inputs.shape()[:-1] + (weight.c.rows,))
        call.exact, call.x, call.out = self.exact, inputs.floats(), out.floats()
        return self.run(<any_op>self.isa.linear, &call, sizeof(call), out, (inputs, weight))

    def linear_gradient(self, gradient, Matrix weight not None):
        """The gradient [..., rows] of a product's result -> that of its input [..., cols]."""
        cdef Array inputs = array(gradient, "gradient", FLOAT32)
        cdef mz_linear call = linear_call(weight, 0, 1, 0, weight.c.rows)
        call.tokens = inputs.rows_of(weight.c.rows)
        cdef Array out = output(inputs.shape()[:-1] + (weight.c.cols,))
        call.transposed = call.is_gradient = True
        call.exact, call.x, call.out = self.exact, inputs.floats(), out.floats()
        return self.run(<any_op>self.isa.linear, &call, sizeof(call), out, (inputs, weight))

    def head_linear(self, x, Matrix weight not None, Py_ssize_t start, Py_ssize_t stop, bint transposed):
        """x [..., heads, cols] -> [..., heads, stop - start], or the reverse: each head has its share of the rows."""
        cdef Array inputs = array(x, "x", FLOAT32)
        cdef mz_linear call = linear_call(weight, 0, inputs.size(-2), start, stop)
        call.tokens = inputs.rows_of(call.head_rows if transposed else weight.c.cols) // call.heads
        cdef Array out = output(inputs.shape()[:-1] + (weight.c.cols if transposed else call.head_rows,))
        call.exact, call.transposed = self.exact, transposed
        call.x, call.out = inputs.floats(), out.floats()
        return self.run(<any_op>self.isa.linear, &call, sizeof(call), out, (inputs, weight))

    def experts(self, x, ids, weights, Matrix gate, Matrix up not None, Matrix down not None, activation, places=None):
        """x [..., hidden], ids and weights [..., top_k] -> [..., hidden]. For "relu2" the gate is None.

        With `places`, expert i is the matrix places[i] of the stacks.
        """
        cdef Array inputs = array(x, "x", FLOAT32), given = array(ids, "ids", INT64)
        cdef mz_experts call
        call.activation = activation_of(activation)
        if (gate is None) != (call.activation.kind == MZ_RELU2):
            raise ValueError(f"the activation {activation!r} {'needs a' if gate is None else 'takes no'} gate")
        gate = up if gate is None else gate  # for the checks; the op does not read it
        shapes = [(m.count, m.c.rows, m.c.cols) for m in (gate, up)] + [(down.count, down.c.cols, down.c.rows)]
        if not shapes[0] == shapes[1] == shapes[2]:
            raise ValueError(f"gate, up and transposed down must have one shape, not {shapes}")
        call.tokens, call.top_k = inputs.rows_of(gate.c.cols), given.size(-1)
        given.expect(inputs.shape()[:-1] + (call.top_k,))
        cdef Array shares = array(weights, "weights", FLOAT32).expect(given.shape())
        cdef Array table = Array.__new__(Array) if places is None else array(places, "places", INT64)
        cdef Py_ssize_t count = gate.count if places is None else table.expect((table.size(0) or 1,)).size(0)
        call.ids, call.places, call.matrices = <int64_t *>given.view.buf, <int64_t *>table.view.buf, gate.count
        for i in range(call.tokens * call.top_k):  # the op checks too, for replays, but names none
            if not 0 <= call.ids[i] < count:
                raise ValueError(f"expert id {call.ids[i]} is outside 0 to {count - 1}")
        cdef Array out = output(inputs.shape())
        call.gate, call.up, call.down, call.experts, call.exact = gate.c, up.c, down.c, count, self.exact
        call.x, call.weights, call.out = inputs.floats(), shares.floats(), out.floats()
        held = inputs, given, shares, gate, up, down, table
        return self.run(<any_op>self.isa.experts, &call, sizeof(call), out, held)

    def routed(self, x, ids, Matrix stack not None, bint transposed, bint summed=False):
        """x [tokens, 1 or top_k, cols], ids [tokens, top_k] -> [tokens, top_k, rows], or from rows to cols.

        If `summed`, each token's results are added, and the middle axis is 1.
        """
        cdef Array inputs = array(x, "x", FLOAT32), given = array(ids, "ids", INT64)
        tokens, top_k = given.expect((given.size(0), given.size(1) or 1)).shape()
        depth, width = (stack.c.rows, stack.c.cols) if transposed else (stack.c.cols, stack.c.rows)
        inputs.expect((tokens, 1 if inputs.size(1) == 1 else top_k, depth))
        cdef Array out = output((tokens, 1 if summed else top_k, width))
        cdef mz_routed call = mz_routed(
            stack=stack.c, count=stack.count, choices=tokens * top_k, share=top_k // inputs.size(1),
            summed=top_k if summed else 1, transposed=transposed, exact=self.exact, x=inputs.floats(),
            ids=<int64_t *>given.view.buf, out=out.floats(),
        )
        return self.run(<any_op>self.isa.routed, &call, sizeof(call), out, (inputs, given, stack))

    def mlp(self, x, Matrix gate, Matrix up not None, Matrix down not None, activation):
        """One expert that every token chooses."""
        choices = array(x, "x", FLOAT32).shape()[:-1] + (1,)
        return self.experts(x, zeros(choices, int64), zeros(choices, float32) + 1, gate, up, down, activation)

    def sum_over_ranks(self, x, SharedMemory shared not None, Py_ssize_t start, Py_ssize_t width):
        """x [..., columns] stands at `start` in rows of `width`, among zeros. -> the ranks' sum of those rows"""
        cdef Array part = array(x, "x", FLOAT32), out = output(part.shape()[:-1] + (width,))
        cdef Py_ssize_t columns = part.size(-1)
        if not 0 <= start <= width - columns:
            raise ValueError(f"{columns} columns from {start} on do not fit in {width}")
        cdef mz_rank_sum call = mz_rank_sum(
            shared.c, part.rows_of(columns), columns, start, width, part.floats(), out.floats()
        )
        return self.run(<any_op>mz_sum_over_ranks, &call, sizeof(call), out, (part, shared))

    def lookup(self, ids, Matrix table not None, first=None):
        """ids [...] -> those rows [..., cols]. A share of a table starts at id `first`, and has zeros for the rest."""
        cdef Array given = array(ids, "ids", INT64), out = output(given.shape() + (table.c.cols,))
        cdef mz_lookup call = mz_lookup(
            table.c, given.view.len // 8, <int64_t *>given.view.buf, out.floats(), first is not None, first or 0
        )
        return self.run(<any_op>self.isa.lookup, &call, sizeof(call), out, (given, table))

    def angles(self, positions, frequencies, float amplitude):
        """positions [...], frequencies [pairs] -> cos and sin [..., pairs]"""
        cdef Array given = array(positions, "positions", INT64), rates = array(frequencies, "frequencies", FLOAT32)
        cdef Py_ssize_t pairs = rates.expect((rates.size(0),)).size(0)
        cdef Array cos = output(given.shape() + (pairs,)), sin = output(cos.shape())
        cdef mz_angles call = mz_angles(
            given.view.len // 8, pairs, amplitude, <int64_t *>given.view.buf, rates.floats(), cos.floats(), sin.floats()
        )
        return self.run(<any_op>self.isa.angles, &call, sizeof(call), cos, (given, rates, sin)), <object>sin.view.obj

    def norm(self, x, weight, bias, float eps, bint centered):
        cdef Array inputs = array(x, "x", FLOAT32), out = output(inputs.shape())
        cdef Py_ssize_t width = inputs.size(-1)
        cdef Array gains = optional(weight, "weight", FLOAT32, (width,))
        cdef Array offsets = optional(bias, "bias", FLOAT32, (width,))
        cdef mz_norm call = mz_norm(
            rows=inputs.rows_of(width), width=width, centered=centered, eps=eps,
            x=inputs.floats(), weight=gains.floats(), bias=offsets.floats(), out=out.floats(),
        )
        return self.run(<any_op>self.isa.norm, &call, sizeof(call), out, (inputs, gains, offsets))

    def combine(
        self, x, gain=1, offset=0, str function="identity", float low=-INFINITY, float high=INFINITY, into=None
    ):
        """clamp(function(x), low, high) * gain + offset, shaped like `into` or else like x. All may be views."""
        cdef Array inputs = operand(x, "x"), gains = operand(gain, "gain"), offsets = operand(offset, "offset")
        cdef Array out = output(inputs.shape()) if into is None else operand(into, "into")
        cdef mz_combine call
        if function not in FUNCTIONS or out.view.readonly:
            raise ValueError(f"combine takes a function of {', '.join(FUNCTIONS)}, and a writable `into`")
        call.sizes = ((1,) * MZ_AXES + out.shape())[out.view.ndim :]
        call.function, call.low, call.high = FUNCTIONS[function], low, high
        call.x, call.gain = broadcast(inputs, call.sizes), broadcast(gains, call.sizes)
        call.offset, call.out = broadcast(offsets, call.sizes), broadcast(out, call.sizes)
        return self.run(<any_op>self.isa.combine, &call, sizeof(call), out, (inputs, gains, offsets))

    def rope(self, x, cos, sin, bint interleaved, bint trailing=False):
        """x [..., heads, width], cos and sin [..., pairs]."""
        cdef Array inputs = array(x, "x", FLOAT32), out = output(inputs.shape()), cosines = array(cos, "cos", FLOAT32)
        cdef Py_ssize_t heads = inputs.size(-2), width = inputs.size(-1), pairs = cosines.size(-1)
        cdef Array sines = array(sin, "sin", FLOAT32).expect(cosines.expect(inputs.shape()[:-2] + (pairs,)).shape())
        if 2 * pairs > width:
            raise ValueError(f"cannot turn {pairs} pairs in a head of {width} channels")
        cdef mz_rope call = mz_rope(
            tokens=cosines.rows_of(pairs), heads=heads, width=width, pairs=pairs, interleaved=interleaved,
            trailing=trailing, x=inputs.floats(), cos=cosines.floats(), sin=sines.floats(), out=out.floats(),
        )
        return self.run(<any_op>self.isa.rope, &call, sizeof(call), out, (inputs, cosines, sines))

    def sinkhorn(self, logits, Py_ssize_t rounds, float eps):
        """logits [..., size, size] -> the same."""
        cdef Array inputs = array(logits, "logits", FLOAT32), out = output(inputs.shape())
        cdef Py_ssize_t size = inputs.size(-2), rows = inputs.rows_of(size)
        if not 1 <= rounds <= LONGEST_AXIS:
            raise ValueError(f"cannot make {rounds} rounds of Sinkhorn's iteration")
        cdef mz_sinkhorn call = mz_sinkhorn(rows // size, size, rounds, eps, inputs.floats(), out.floats())
        return self.run(<any_op>self.isa.sinkhorn, &call, sizeof(call), out, (inputs,))

    def mix(self, weights, streams):
        """weights [..., inputs, outputs], streams [..., inputs, width] -> [..., outputs, width]."""
        cdef Array shares = array(weights, "weights", FLOAT32), given = array(streams, "streams", FLOAT32)
        cdef Py_ssize_t inputs = given.size(-2), outputs = shares.size(-1), width = given.size(-1)
        shares.expect(given.shape()[:-1] + (outputs,))
        if not inputs:
            raise ValueError("there are no streams to mix")
        cdef Array out = output(given.shape()[:-2] + (outputs, width))
        cdef Py_ssize_t tokens = given.rows_of(width) // inputs
        cdef mz_mix call = mz_mix(tokens, inputs, outputs, width, shares.floats(), given.floats(), out.floats())
        return self.run(<any_op>self.isa.mix, &call, sizeof(call), out, (shares, given))

    def route(self, logits, selection_bias, Py_ssize_t top_k, bint sigmoid, bint normalize, float scale,
              Py_ssize_t groups, Py_ssize_t top_groups, bint sqrt_softplus=False, expert_scales=None, table=None,
              token_ids=None):
        """logits [..., experts] -> ids and weights [..., top_k]. A table [vocabulary, top_k] gives the ids instead."""
        cdef Array inputs = array(logits, "logits", FLOAT32), listed = Array.__new__(Array), tokens = listed
        cdef Py_ssize_t experts = inputs.size(-1)
        cdef Array bias = optional(selection_bias, "selection_bias", FLOAT32, (experts,))
        cdef Array scales = optional(expert_scales, "expert_scales", FLOAT32, (experts,))
        if not 1 <= top_groups <= groups or experts % groups or (top_groups < groups and experts < 2 * groups):
            raise ValueError(f"cannot keep {top_groups} of {groups} groups of {experts} experts")
        if not 1 <= top_k <= experts // groups * top_groups:
            raise ValueError(f"cannot choose {top_k} of {experts // groups * top_groups} experts")
        cdef Array weights = output(inputs.shape()[:-1] + (top_k,))
        cdef Array ids = array(empty(weights.shape(), int64), "ids", INT64)
        cdef mz_route call
        call.vocabulary = 0
        if table is not None:
            listed = array(table, "table", INT64)
            call.vocabulary = listed.expect((listed.size(0), top_k)).size(0)
            tokens = array(token_ids, "token_ids", INT64).expect(inputs.shape()[:-1])
        call.table, call.token_ids = <int64_t *>listed.view.buf, <int64_t *>tokens.view.buf
        call.tokens, call.experts, call.top_k = inputs.rows_of(experts), experts, top_k
        call.groups, call.top_groups = groups, top_groups
        call.sigmoid, call.sqrt_softplus, call.normalize, call.scale = sigmoid, sqrt_softplus, normalize, scale
        call.logits, call.selection_bias, call.expert_scales = inputs.floats(), bias.floats(), scales.floats()
        call.ids, call.weights = <int64_t *>ids.view.buf, weights.floats()
        held = inputs, bias, scales, ids, listed, tokens
        return <object>ids.view.obj, self.run(<any_op>self.isa.route, &call, sizeof(call), weights, held)

    def store(self, Batch batch not None, x):
        """x [tokens, heads, width]"""
        cdef Array new = array(x, "x", FLOAT32).expect((batch.tokens, batch.heads(), batch.width()))
        cdef mz_store call = mz_store(&batch.c, batch.heads(), batch.width(), new.floats())
        self.run(<any_op>self.isa.store, &call, sizeof(call), new, (batch,))

    def attention(self, Batch keys not None, Batch values not None, queries, Py_ssize_t value_width, float scale,
                  sinks=None, window=None, selection=None, Batch entries=None):
        """queries [tokens, heads, width], selection [tokens, places] -> [tokens, heads, value_width]."""
        cdef Array q = array(queries, "queries", FLOAT32), chosen = Array.__new__(Array)
        cdef Py_ssize_t heads = q.size(1), places = 0
        q.expect((keys.tokens, heads, keys.width()))
        if heads % keys.heads() or values.heads() != keys.heads() or not 1 <= value_width <= values.width():
            raise ValueError(f"queries of shape {q.shape()} do not fit keys {keys.shape} and values {values.shape}")
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        keys.expect_every_token()
        values.expect_every_token()
        if entries is not None:
            entries.expect(keys.shape, recurrent=False)
            if keys is not values or entries.tokens != keys.tokens:
                raise ValueError("entries need keys and values in one state, and the same pass as those")
        if selection is not None:
            chosen = array(selection, "selection", "i")
            places = chosen.expect((keys.tokens, chosen.size(1))).size(1)
            if not places or keys is not values or (window is not None and entries is None):
                raise ValueError("a selection needs at least one place, keys and values in one state, and no window")
        cdef Array sink_logits = optional(sinks, "sinks", FLOAT32, (heads,))
        cdef Array out = output((keys.tokens, heads, value_width))
        cdef mz_attention call = mz_attention(
            keys=&keys.c, values=&values.c, heads=heads, kv_heads=keys.heads(), width=keys.width(),
            value_width=value_width, window=min(window or LONGEST_AXIS, LONGEST_AXIS), places=places, scale=scale,
            selection=<int32_t *>chosen.view.buf, queries=q.floats(), sinks=sink_logits.floats(), out=out.floats(),
            exact=self.exact, entries=NULL,
        )
        if entries is not None:
            call.entries = &entries.c
        held = keys, values, entries, q, chosen, sink_logits
        return self.run(<any_op>self.isa.attention, &call, sizeof(call), out, held)

    def attention_gradient(self, queries, keys, values, key_channels, of_outputs, float scale):
        """-> the gradients of queries, keys and values. All shapes are those of mz_attention_gradient."""
        cdef Array q = array(queries, "queries", FLOAT32), given = array(of_outputs, "of_outputs", FLOAT32)
        cdef Array k = array(keys, "keys", FLOAT32), v = array(values, "values", FLOAT32)
        cdef Array channels = array(key_channels, "key_channels", FLOAT32)
        tokens, heads, width = q.expect((q.size(0) or 1, q.size(1) or 1, q.size(2) or 1)).shape()
        value_width, kv_heads = given.expect((tokens, heads, given.size(2) or 1)).size(2), k.size(0) or 1
        padded, key_row, value_row = [ceil_div(size, MZ_STRIP) * MZ_STRIP for size in (tokens, width, value_width)]
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot share {kv_heads} key heads evenly")
        k.expect((kv_heads, tokens, key_row)), v.expect((kv_heads, tokens, value_row))
        channels.expect((kv_heads, width, padded))
        cdef Array of_q = output((heads, width, padded))
        cdef Array of_k = array(zeros((heads, tokens, key_row), float32), "out", FLOAT32)
        cdef Array of_v = array(zeros((heads, tokens, value_row), float32), "out", FLOAT32)
        cdef mz_attention_gradient call = mz_attention_gradient(
            tokens, heads, kv_heads, width, value_width, scale, q.floats(), given.floats(), k.floats(), v.floats(),
            channels.floats(), of_q.floats(), of_k.floats(), of_v.floats(),
        )
        held = q, given, k, v, channels, of_k, of_v
        result = self.run(<any_op>self.isa.attention_gradient, &call, sizeof(call), of_q, held)
        return result, <object>of_k.view.obj, <object>of_v.view.obj

    def select(self, Batch keys not None, queries, weights, Py_ssize_t top_k, Py_ssize_t pool, bint with_tail):
        """queries [tokens, heads, width], weights [tokens, heads] -> int32 [tokens, places]."""
        cdef Array q = array(queries, "queries", FLOAT32)
        cdef Py_ssize_t heads = q.size(1)
        q.expect((keys.tokens, heads, keys.width()))
        cdef Array shares = array(weights, "weights", FLOAT32).expect((keys.tokens, heads))
        if not 1 <= pool <= top_k <= LONGEST_AXIS or not heads:
            raise ValueError(f"cannot select {top_k} keys in runs of {pool} with {heads} heads")
        if pool > 1:
            keys.expect_every_token()
        cdef Py_ssize_t best = top_k // pool, tail = pool - 1 if with_tail else 0
        cdef Array out = array(empty((keys.tokens, best * pool + tail), "int32"), "out", "i")
        cdef mz_select call = mz_select(
            &keys.c, heads, keys.width(), pool, best, tail, q.floats(), shares.floats(), <int32_t *>out.view.buf
        )
        return self.run(<any_op>self.isa.select, &call, sizeof(call), out, (keys, q, shares))

    def pool(self, Batch batch not None, bias):
        """bias [pool, width] -> [tokens, width]"""
        cdef Array offsets = array(bias, "bias", FLOAT32), out = output((batch.tokens, batch.width()))
        offsets.expect((offsets.size(0) or 1, batch.width()))
        batch.expect((2, batch.width()), recurrent=False)
        batch.expect_every_token()
        cdef mz_pool call = mz_pool(&batch.c, offsets.size(0), batch.width(), offsets.floats(), out.floats())
        return self.run(<any_op>self.isa.pool, &call, sizeof(call), out, (batch, offsets))

    def compress(self, Batch batch not None, bias, bint overlap):
        """bias [rate, the state's width] -> entries [tokens, that or half of it], and int64 starts [tokens]"""
        cdef Array offsets = array(bias, "bias", FLOAT32)
        cdef Py_ssize_t width = batch.width() // (1 + overlap)
        offsets.expect((offsets.size(0) or 1, batch.width()))
        batch.expect((2, width * (1 + overlap)), recurrent=False)
        batch.expect_every_token()
        cdef Array out = output((batch.tokens, width)), starts = array(empty(batch.tokens, int64), "starts", INT64)
        cdef mz_compress call = mz_compress(
            &batch.c, offsets.size(0), width, overlap, offsets.floats(), <int64_t *>starts.view.buf, out.floats()
        )
        held = batch, offsets, starts
        return self.run(<any_op>self.isa.compress, &call, sizeof(call), out, held), <object>starts.view.obj

    def convolution(self, Batch batch not None, weight, bias):
        """weight [channels, 1, kernel_size] -> [tokens, channels]"""
        cdef Array weights = array(weight, "weight", FLOAT32)
        cdef Py_ssize_t channels = batch.width(), kernel_size = weights.size(2)
        batch.expect((1, channels), recurrent=False)
        batch.expect_every_token()
        weights.expect((channels, 1, kernel_size))
        if not 1 <= kernel_size <= MZ_MAX_KERNEL_SIZE:
            raise ValueError(f"kernel_size must be from 1 to {MZ_MAX_KERNEL_SIZE}, not {kernel_size}")
        cdef Array offsets = optional(bias, "bias", FLOAT32, (channels,)), out = output((batch.tokens, channels))
        cdef mz_convolution call = mz_convolution(
            &batch.c, channels, kernel_size, weights.floats(), offsets.floats(), out.floats()
        )
        return self.run(<any_op>self.isa.convolution, &call, sizeof(call), out, (batch, weights, offsets))

    def mamba(self, Batch batch not None, x, log_decay, B, C):
        """The shapes are those of `ops.mamba.mamba_scan`, with one axis for all tokens."""
        cdef Array inputs = array(x, "x", FLOAT32), writes = array(B, "B", FLOAT32)
        t, g, h, p, n = batch.tokens, inputs.size(1), inputs.size(2), inputs.size(3), writes.size(2)
        batch.expect((g, h, p, n), recurrent=True)
        cdef Array out = output(inputs.expect((t, g, h, p)).shape())
        cdef Array reads = array(C, "C", FLOAT32).expect(writes.expect((t, g, n)).shape())
        cdef Array decays = array(log_decay, "log_decay", FLOAT32).expect((t, g, h))
        cdef mz_mamba call = mz_mamba(
            &batch.c, g, g * h, p, n, inputs.floats(), decays.floats(), writes.floats(), reads.floats(), out.floats()
        )
        return self.run(<any_op>self.isa.mamba, &call, sizeof(call), out, (batch, inputs, decays, writes, reads))

    def delta(self, Batch batch not None, q, k, v, decay, beta):
        """The shapes are those of `ops.delta.delta_scan`, with one axis for all tokens."""
        cdef Array queries = array(q, "q", FLOAT32), values = array(v, "v", FLOAT32)
        t, h, value_width = batch.tokens, values.size(1), values.size(2)
        key_heads, key_width = queries.size(1), queries.size(2)
        batch.expect((h, key_width, value_width), recurrent=True)
        if not key_heads or h % key_heads:
            raise ValueError(f"{h} value heads cannot share {key_heads} key heads evenly")
        cdef Array out = output(values.expect((t, h, value_width)).shape())
        cdef Array keys = array(k, "k", FLOAT32).expect(queries.expect((t, key_heads, key_width)).shape())
        cdef Array decays = array(decay, "decay", FLOAT32)
        decays.expect((t, h, 1 if decays.size(2) == 1 else key_width))
        cdef Array rates = array(beta, "beta", FLOAT32).expect((t, h))
        cdef mz_delta call = mz_delta(
            batch=&batch.c, heads=h, key_heads=key_heads, key_width=key_width, value_width=value_width,
            decays=decays.size(2), q=queries.floats(), k=keys.floats(), decay=decays.floats(), v=values.floats(),
            beta=rates.floats(), out=out.floats(),
        )
        return self.run(<any_op>self.isa.delta, &call, sizeof(call), out, (batch, queries, keys, values, decays, rates))

    def sample(self, scores, float sharpness, size_t top_k, float top_p, float min_p, double uniform):
        """scores [vocabulary] -> int64 [1], as in `ops.sample.sample`."""
        cdef Array inputs = array(scores, "scores", FLOAT32), out = array(empty(1, int64), "out", INT64)
        cdef Py_ssize_t count = inputs.expect((inputs.size(0) or 1,)).size(0)
        if not (0 < sharpness < INFINITY and 0 <= top_p <= 1 and 0 <= min_p <= 1 and 0 <= uniform < 1):
            raise ValueError(f"cannot sample at {uniform} with sharpness {sharpness}, top_p {top_p} and min_p {min_p}")
        cdef mz_sample call = mz_sample(
            count, top_k, sharpness, top_p, min_p, uniform, inputs.floats(), <int64_t *>out.view.buf
        )
        return self.run(<any_op>self.isa.sample, &call, sizeof(call), out, (inputs,))

    def quantize(self, values, str source, str format, data, scales, zeros=None):
        """Fills the parts of a packed matrix from values [rows, cols] in the float format `source`."""
        run_quantize(self, values, source, format, data, scales, zeros)

    def round_group(self, originals, values, feedback, importances, errors, codes, scales, levels, trials, units):
        """Fills `errors`, `codes` and `scales` for one group of inputs. See mz_round in csrc/kernels.h."""
        run_round(self, originals, values, feedback, importances, errors, codes, scales, levels, trials, units)

    def pack(self, codes, int bits, bint paired, data):
        """Fills the data of a packed matrix from codes [rows, cols], or from pairs of them [rows, cols / 2]."""
        run_pack(self, codes, bits, paired, data)

    def repack(self, blocks, Py_ssize_t first_byte, moves, Py_ssize_t items, out):
        """Fills one part of a packed stack from blocks [matrix, row, block, byte]. See formats/repack.py."""
        run_repack(self, blocks, first_byte, moves, items, out)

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
    call.weight = weight.c
    call.transposed = call.is_gradient = call.precise = call.joined = False
    call.heads, call.first_row, call.head_rows, call.head_step = heads, start, stop - start, rows // heads
    call.weight.data += index * weight.c.data_step
    if call.weight.scales:
        call.weight.scales += index * weight.c.scale_step
    if call.weight.mins:
        call.weight.mins += index * weight.c.scale_step
    if call.weight.subscales:
        call.weight.subscales += index * weight.c.subscale_step
    if call.weight.zeros:
        call.weight.zeros += index * weight.c.zero_step
    if call.weight.bias:
        call.weight.bias += index * rows
    return call
