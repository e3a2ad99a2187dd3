# Loading: reading a file, and the ops that make packed matrices. All write into arrays that the caller gives.

from posix.unistd cimport pread

cdef Py_ssize_t SMALLEST_READ = 1 << 16  # bytes for one thread
# What `Ops.quantize` makes, and whether each has zeros.
QUANTIZERS = {"int8": False, "int6": True, "int5": True, "int4": True, "int3": True}


cdef Array plain_matrix(object source, str name, str types):
    cdef Array result = array(source, name, types)
    return result.expect((result.size(0) or 1, result.size(1) or 1))


cdef Array panels(object target, str name, str types, Py_ssize_t rows, Py_ssize_t items, Py_ssize_t width):
    cdef Array result = array(target, name, types)
    if result.view.readonly:
        raise ValueError(f"{name} must be writable")
    return result.expect((ceil_div(rows, MZ_STRIP) * MZ_STRIP // MZ_PANEL, items, width))


cdef Array panel_lines(object target, Py_ssize_t rows, Py_ssize_t cols, int bits):
    return panels(target, "data", "B", rows, ceil_div(cols, MZ_GROUP) * bits, 4 * MZ_PANEL)


cdef run_quantize(Ops ops, values, str source, str format, data, scales, zeros):
    if source not in FLOAT_TYPES or format not in QUANTIZERS:
        raise ValueError(f"cannot quantise {source!r} to {format!r}")
    if QUANTIZERS[format] != (zeros is not None):
        raise ValueError(f"{format} {'needs' if zeros is None else 'has no'} zeros")
    cdef Array given = plain_matrix(values, "values", FLOAT_TYPES[source])
    cdef Py_ssize_t rows = given.size(0), cols = given.size(1), groups = ceil_div(cols, MZ_GROUP)
    cdef Array out = panel_lines(data, rows, cols, MZ_LAYOUTS[<int>FORMATS[format]].lines)
    cdef Array steps = panels(scales, "scales", "H", rows, groups, MZ_PANEL)
    cdef Array points = Array.__new__(Array) if zeros is None else panels(zeros, "zeros", "B", rows, groups, MZ_PANEL)
    cdef mz_quantize call = mz_quantize(
        source=FORMATS[source], format=FORMATS[format], rows=rows, cols=cols, values=<uint8_t *>given.view.buf,
        data=<uint8_t *>out.view.buf, scales=<uint16_t *>steps.view.buf, zeros=<uint8_t *>points.view.buf,
    )
    ops.run(<any_op>ops.isa.quantize, &call, sizeof(call), out, (given, steps, points))


cdef run_round(Ops ops, originals, values, feedback, importances, errors, codes, scales, levels, trials, units):
    cdef Array given = plain_matrix(values, "values", FLOAT32)
    cdef Py_ssize_t rows = given.size(1)
    shape = given.expect((MZ_GROUP, ceil_div(rows, MZ_PANEL) * MZ_PANEL)).shape()
    cdef Array first = array(originals, "originals", FLOAT32).expect(shape)
    cdef Array upper = array(feedback, "feedback", FLOAT32).expect((MZ_GROUP, MZ_GROUP))
    cdef Array weights = array(importances, "importances", FLOAT32).expect((MZ_GROUP,))
    cdef Array out = array(errors, "errors", FLOAT32).expect(shape), chosen = array(codes, "codes", "B").expect(shape)
    cdef Array steps = array(scales, "scales", FLOAT32).expect((rows,)), bases = optional(units, "units", FLOAT32, (rows,))
    cdef Array table = array(levels, "levels", "i"), tried = array(trials, "trials", FLOAT32)
    tried.expect((tried.size(0) or 1,))
    if table.shape() not in [(4,), (8,), (16,), (32,), (64,)]:
        raise ValueError(f"there must be 4, 8, 16, 32 or 64 levels, not {table.shape()}")
    if out.view.readonly or chosen.view.readonly or steps.view.readonly:
        raise ValueError("errors, codes and scales must be writable")
    cdef mz_round call = mz_round(
        rows=rows, level_count=table.size(0), trial_count=tried.size(0), originals=first.floats(), values=given.floats(),
        feedback=upper.floats(), importances=weights.floats(), levels=<int32_t *>table.view.buf, trials=tried.floats(),
        units=bases.floats(), errors=out.floats(), codes=<uint8_t *>chosen.view.buf, scales=steps.floats(),
    )
    ops.run(<any_op>ops.isa.round, &call, sizeof(call), out, (given, first, upper, weights, chosen, steps, bases, table, tried))


cdef run_pack(Ops ops, codes, int bits, bint paired, data):
    if bits != 4 and (bits != 8 or paired):
        raise ValueError(f"cannot pack {'pairs of ' if paired else ''}codes of {bits} bits")
    cdef Array given = plain_matrix(codes, "codes", "B")
    cdef Array out = panel_lines(data, given.size(0), given.size(1) * (2 if paired else 1), bits)
    cdef mz_pack call = mz_pack(
        rows=given.size(0), row_bytes=given.size(1), lines=out.size(1), bits=bits, paired=paired,
        codes=<uint8_t *>given.view.buf, data=<uint8_t *>out.view.buf,
    )
    ops.run(<any_op>ops.isa.pack, &call, sizeof(call), out, (given,))


cdef run_repack(Ops ops, blocks, Py_ssize_t first_byte, moves, Py_ssize_t items, target):
    cdef Array given = array(blocks, "blocks", "B"), table = plain_matrix(moves, "moves", "i")
    cdef Array out = array(target, "out", "B")
    count, rows, row_blocks, block_bytes = given.expect(tuple([given.size(axis) or 1 for axis in range(4)])).shape()
    table.expect((table.size(0), 4))
    if out.view.readonly or out.size(-1) not in (MZ_PANEL, 2 * MZ_PANEL, 4 * MZ_PANEL):
        raise ValueError("out must be writable, and its items of 1, 2 or 4 bytes")
    if not (0 <= first_byte < block_bytes < 4 * MZ_BLOCK_WORDS - 4 and 0 < items <= MZ_BLOCK_WORDS):
        raise ValueError(f"cannot make {items} items of a block of {block_bytes} bytes, from byte {first_byte}")
    out.expect((count, ceil_div(rows, MZ_STRIP) * MZ_STRIP // MZ_PANEL, row_blocks * items, out.size(-1)))
    cdef mz_repack call = mz_repack(
        count=count, rows=rows, blocks=row_blocks, block_bytes=block_bytes, first_byte=first_byte, words=0, items=items,
        item_bytes=out.size(-1) // MZ_PANEL, move_count=table.size(0), moves=<uint32_t *>table.view.buf,
        source=<uint8_t *>given.view.buf, out=<uint8_t *>out.view.buf,
    )
    cdef size_t move, word
    for move in range(call.move_count):
        word = call.moves[4 * move + 1]
        if word < MZ_BLOCK_WORDS - 1:
            call.words = max(call.words, word + 1)
    ops.run(<any_op>ops.isa.repack, &call, sizeof(call), out, (given, table))


cdef struct Reading:
    int descriptor
    char *memory
    Py_ssize_t offset, size, share
    bint has_failed


cdef void read_share(const void *job, size_t part, int thread) noexcept nogil:
    cdef Reading *reading = <Reading *>job
    cdef Py_ssize_t start = part * reading.share, count = min(reading.share, reading.size - start)
    if pread(reading.descriptor, reading.memory + start, count, reading.offset + start) != count:
        reading.has_failed = True


def read_file(int descriptor, Py_ssize_t offset, buffer, int threads):
    """Each thread fills a share of the buffer. Returns whether all of it was filled."""
    cdef Array target = array(buffer, "buffer", "B")
    if target.view.readonly or not 0 <= offset < 1 << 62 or not 1 <= threads <= MZ_MAX_THREADS:
        raise ValueError(f"cannot read at {offset} on {threads} threads, or the buffer is not writable")
    cdef Py_ssize_t size = target.view.len, share = max(ceil_div(size, threads), SMALLEST_READ)
    cdef size_t parts = ceil_div(size, share)
    cdef Reading reading = Reading(descriptor, <char *>target.view.buf, offset, size, share, False)
    cdef mz_process_host host = open_host(threads)
    with nogil:
        host.base.run(&host.base, read_share, &reading, parts)
    close_host(&host, MZ_OK)
    return not reading.has_failed
