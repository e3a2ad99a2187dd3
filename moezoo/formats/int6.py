"""int6: six bits for each weight, and a scale and a zero point for each group of a row's inputs."""

from moezoo.formats.panels import Narrow
from moezoo.formats.weights import register


class Int6(Narrow):
    name = "int6"
    bits = 6.75
    code_bits = 6
    zero_steps = 2
    overhang = 0.0
    foreign_error = 0.08


register(Int6())
