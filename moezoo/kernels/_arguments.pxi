# Checked views of the arguments: after these, the C code may trust every pointer and size.

cdef str FLOAT32 = "f"
cdef str INT64 = "lq"
cdef dict TYPE_NAMES = {  # by the buffer protocol's codes
    "f": "float32", "lq": "int64", "i": "int32", "B": "uint8", "H": "uint16",
    "feb": "float32, float16 or int8",
}
cdef Py_ssize_t LONGEST_AXIS = 1 << 30  # the kernels index within a row in 32 bits


@cython.final
@cython.freelist(16)
cdef class Array:
    """Holds a buffer, so that its memory outlives a call made without the GIL."""

    cdef Py_buffer view
    cdef str name

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef float *floats(self) noexcept:
        return <float *>self.view.buf

    cdef tuple shape(self):
        return tuple([self.view.shape[axis] for axis in range(self.view.ndim)])

    cdef Py_ssize_t size(self, int axis) except -1:
        cdef int place = axis + self.view.ndim if axis < 0 else axis
        if not 0 <= place < self.view.ndim:
            raise ValueError(f"{self.name} has too few dimensions: its shape is {self.shape()}")
        return self.view.shape[place]

    cdef Array expect(self, tuple shape):
        cdef bint same = self.view.ndim == len(shape)
        for axis in range(self.view.ndim):
            same = same and self.view.shape[axis] == <Py_ssize_t>shape[axis]
        if not same:
            raise ValueError(f"{self.name} has shape {self.shape()}, expected {shape}")
        return self

    cdef Array with_plain_rows(self):
        for axis in range(self.view.ndim):
            stride, is_last = self.view.strides[axis], axis == self.view.ndim - 1
            if self.view.shape[axis] > 1 and (stride != self.view.itemsize if is_last else stride < 0):
                raise ValueError(f"{self.name} must be contiguous along its last axis, and not reversed")
        return self

    cdef Py_ssize_t step(self) noexcept:
        """In bytes, from one matrix of a stack to the next."""
        return self.view.strides[0] if self.view.ndim and self.view.shape[0] > 1 else self.view.len

    cdef Py_ssize_t rows_of(self, Py_ssize_t width) except -1:
        """How many vectors of this width the array holds along its last axis."""
        if width < 1 or self.size(-1) != width:
            raise ValueError(f"{self.name} has shape {self.shape()}, expected [..., {width or 'at least 1'}]")
        return self.view.len // self.view.itemsize // width


cdef Array array(object source, str name, str types, bint strided=False):
    cdef Array result = Array.__new__(Array)
    if not PyObject_CheckBuffer(source):
        raise ValueError(f"{name} must be an array, not {type(source).__name__}")
    PyObject_GetBuffer(source, &result.view, PyBUF_RECORDS_RO)
    result.name = name
    cdef const char *code = result.view.format
    cdef Py_UCS4 letter = <unsigned char>code[0]
    cdef int size = 4 if letter in "fi" else 8 if letter in "lq" else 2 if letter in "He" else 1
    if code[0] == 0 or code[1] != 0 or letter not in types or result.view.itemsize != size:
        raise ValueError(f"{name} must be aligned {TYPE_NAMES[types]}, not {getattr(source, 'dtype', code.decode())}")
    if <size_t>result.view.buf % result.view.itemsize:
        raise ValueError(f"{name} is not aligned to its own type")
    if not strided and not PyBuffer_IsContiguous(&result.view, b"C"):
        raise ValueError(f"{name} must be contiguous")
    for axis in range(result.view.ndim):
        if result.view.shape[axis] > LONGEST_AXIS:
            raise ValueError(f"{name} is too large: its shape is {result.shape()}")
    return result


cdef Array optional(object source, str name, str types, tuple shape):
    """An absent array has a NULL buffer."""
    return Array.__new__(Array) if source is None else array(source, name, types).expect(shape)


cdef Array stack_part(object source, str name, str types, tuple shape):
    """Each matrix is contiguous. There may be gaps between them, as in a rank's rows of a mapped stack."""
    cdef Array result = array(source, name, types, strided=True).expect(shape)
    cdef Py_ssize_t size = result.view.itemsize
    for axis in range(result.view.ndim - 1, 0, -1):
        if result.view.shape[axis] > 1 and result.view.strides[axis] != size:
            raise ValueError(f"{name} must be contiguous")
        size *= result.view.shape[axis]
    if result.step() < size or result.step() % result.view.itemsize:
        raise ValueError(f"{name} must be contiguous")
    return result


cdef dict FUNCTIONS = {
    "identity": MZ_IDENTITY, "silu": MZ_SILU, "softplus": MZ_SOFTPLUS, "sigmoid": MZ_SIGMOID, "exp": MZ_EXP,
    "gelu": MZ_GELU,
}
cdef dict ACTIVATIONS = {"geglu": MZ_GEGLU, "relu2": MZ_RELU2}


cdef mz_activation activation_of(object source) except *:
    """From SwiGLU's four numbers, or another activation's name."""
    if not isinstance(source, str):
        gate_scale, alpha, limit, up_offset = source
        return mz_activation(gate_scale, alpha, limit, up_offset, MZ_SWIGLU)
    if source not in ACTIVATIONS:
        raise ValueError(f"the activation must be SwiGLU's four numbers or one of {list(ACTIVATIONS)}, not {source!r}")
    return mz_activation(0, 0, 0, 0, ACTIVATIONS[source])


cdef Array operand(object source, str name):
    """A number, or a float32 view of up to MZ_AXES axes."""
    if isinstance(source, (int, float)):
        source = numpy.array([source], float32)
    cdef Array result = array(source, name, FLOAT32, strided=True).with_plain_rows()
    if result.view.ndim > MZ_AXES:
        raise ValueError(f"{name} must have at most {MZ_AXES} dimensions, not shape {result.shape()}")
    return result


cdef mz_operand broadcast(Array source, const size_t *sizes) except *:
    cdef mz_operand result
    cdef int missing = MZ_AXES - source.view.ndim
    result.data = source.floats()
    for axis in range(<int>MZ_AXES):
        size = 1 if axis < missing else source.view.shape[axis - missing]
        if size != 1 and (size != <Py_ssize_t>sizes[axis] or source.view.strides[axis - missing] % 4):
            raise ValueError(f"{source.name} has shape {source.shape()}, which does not fit the result's")
        result.steps[axis] = 0 if size == 1 else source.view.strides[axis - missing] // 4
    return result


cdef Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) except -1:
    return (a + b - 1) // b


cdef dict FORMATS = {"float32": MZ_FLOAT32, "bfloat16": MZ_BFLOAT16, "float16": MZ_FLOAT16, "fp8": MZ_FP8}
FORMATS.update({MZ_LAYOUTS[packed].name.decode(): packed for packed in range(<int>MZ_INT8, <int>MZ_FIRST_WIDENED)})
cdef dict FLOAT_TYPES = {"float32": "f", "bfloat16": "H", "float16": "H"}  # 16-bit floats arrive as their bits


@cython.final
@cython.auto_pickle(False)
cdef class Matrix:
    """A stack of `count` matrices [rows, cols], checked once. docs/kernels.md gives the layouts."""

    cdef mz_matrix c
    cdef Py_ssize_t count
    cdef Array data, scales, zeros, mins, subscales, codebook, bias

    def __cinit__(self, str format, Py_ssize_t count, Py_ssize_t rows, Py_ssize_t cols, data, bias=None, scales=None,
                  str scale_format="float32", zeros=None, Py_ssize_t scale_rows=1, Py_ssize_t scale_cols=MZ_GROUP,
                  mins=None, subscales=None, codebook=None):
        if format not in FORMATS:
            raise ValueError(f"unknown weight format {format!r}")
        if not all([1 <= size <= LONGEST_AXIS for size in (count, rows, cols, scale_rows, scale_cols)]):
            raise ValueError(f"bad matrix sizes: {count} x {rows} x {cols}, scaled in {scale_rows} x {scale_cols}")
        if scale_cols % MZ_GROUP:
            raise ValueError(f"a scale must cover a multiple of {MZ_GROUP} inputs, not {scale_cols}")
        self.count, self.c.rows, self.c.cols, self.c.format = count, rows, cols, FORMATS[format]
        self.c.scale_rows, self.c.scale_cols, self.c.row_scales = scale_rows, scale_cols, ceil_div(cols, scale_cols)
        self.scales = self.zeros = self.mins = self.subscales = self.codebook = Array.__new__(Array)
        if format in FLOAT_TYPES:
            self.data = array(data, "weight", FLOAT_TYPES[format], strided=True)
            self.data.expect((count, rows, cols)).with_plain_rows()
        elif format == "fp8":
            self.data = stack_part(data, "weight", "B", (count, rows, cols))
            self.scales = stack_part(scales, "scales", FLOAT32, (count, ceil_div(rows, scale_rows), self.c.row_scales))
        else:
            self.hold_packed(format, data, scales, scale_format, zeros, mins, subscales, codebook)
        self.bias = optional(bias, "bias", FLOAT32, (count, rows))
        self.c.data, self.c.data_step = <uint8_t *>self.data.view.buf, self.data.step()
        self.c.scales, self.c.scale_step = <uint8_t *>self.scales.view.buf, self.scales.step()
        self.c.zeros, self.c.zero_step = <uint8_t *>self.zeros.view.buf, self.zeros.step()
        self.c.subscales, self.c.subscale_step = <uint8_t *>self.subscales.view.buf, self.subscales.step()
        self.c.mins, self.c.codebook = <uint8_t *>self.mins.view.buf, <uint32_t *>self.codebook.view.buf
        self.c.bias = self.bias.floats()
        self.c.row_bytes = self.data.view.len // count // self.data.size(1) // (1 if format == "fp8" else MZ_PANEL)
        if format in FLOAT_TYPES:  # perhaps a view, such as the gate half of a stack of gate and up
            self.c.data_step, self.c.row_bytes = self.data.view.strides[0], self.data.view.strides[1]

    cdef hold_packed(self, str format, data, scales, str scale_format, zeros, mins, subscales, codebook):
        cdef mz_layout layout = MZ_LAYOUTS[<int>self.c.format]
        panels, groups = ceil_div(self.c.rows, MZ_STRIP) * MZ_STRIP // MZ_PANEL, ceil_div(self.c.cols, MZ_GROUP)
        self.data = stack_part(data, "weight", "B", (self.count, panels, groups * layout.lines, MZ_PANEL * 4))
        if format != "mxfp4":
            fixed = "float32" if format == "nvfp4" else "float16" if self.c.format > MZ_NVFP4 else scale_format
            if scale_format not in FLOAT_TYPES or scale_format != fixed:
                raise ValueError(f"{format} cannot have scales in {scale_format!r}")
            self.c.scale_format = FORMATS[scale_format]
        grid = (self.count, panels, self.c.row_scales, MZ_PANEL)
        types = "B" if format == "mxfp4" else FLOAT_TYPES[scale_format]
        self.scales = stack_part(scales, "scales", types, grid)
        if zeros is not None:
            self.zeros = stack_part(zeros, "zeros", "B", grid)
        if layout.has_mins:
            self.mins = stack_part(mins, "mins", types, grid)
            if self.mins.step() != self.scales.step():
                raise ValueError("mins must be spaced as the scales are")
        self.c.row_subscales = groups * layout.subscale_bytes
        if layout.subscale_bytes:
            self.subscales = stack_part(subscales, "subscales", "B", (*grid[:2], self.c.row_subscales, MZ_PANEL))
        if layout.index_bits:
            self.codebook = array(codebook, "codebook", "i").expect((4 + (1 << layout.index_bits) // 2,))
