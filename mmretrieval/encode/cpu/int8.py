"""Linear layers in eight bits, close enough to float32 that nobody sees a difference in the results.

Plain rounding fails on these models, because a few channels carry values hundreds of times larger than the rest. So a
layer's input is first evened out, and the inverse of each step goes into the weights:

- After a norm, each channel is centred and scaled to share the burden with its weights (as in SmoothQuant, Xiao et
  al., 2023). That folds into the norm's own scale and shift.
- Groups of channels are mixed by a Hadamard matrix (as in QuaRot, Ashkboos et al., 2024), which spreads what is left.

Every scale is a constant or comes from one token, so a vector never depends on the rest of its batch.
"""

import math
from collections.abc import Iterable

import numpy as np
from onnx import numpy_helper

from mmretrieval.encode.cpu.dense import Dense
from mmretrieval.encode.cpu.graph import Graph, Value
from mmretrieval.encode.cpu.weights import Linear, Norm

_GROUP = 16
_ZERO = np.uint8(128)
_TINY = 1e-20
_FEW_TOKENS = 100


class Int8Dense(Dense):
    def __init__(self, graph: Graph, normed: Iterable[np.ndarray], *, cautious: bool) -> None:
        """`normed` holds what each norm put out on the calibration inputs, [tokens, width], in the graph's order.

        A `cautious` graph is slower: it scales every token on its own in every layer.
        """
        super().__init__(graph)
        self._observed = iter(normed)
        self._cautious = cautious

    def from_norm(self, x: Value, norm: Norm, *layers: Linear) -> list[Value]:
        seen = next(self._observed).astype(np.float32)
        centre = seen.mean(axis=0)
        reach = np.sqrt(sum(np.square(layer.weight).sum(axis=1) for layer in layers))
        gain = np.sqrt(_floored(reach) / _floored(seen.std(axis=0)))
        gain /= np.median(gain)
        x = self.graph.norm(x, Norm(norm.scale * gain, (norm.shift - centre) * gain, norm.epsilon))
        x = self._mix(x, len(gain))
        evened = [Linear(layer.weight / gain[:, None], layer.bias + centre @ layer.weight) for layer in layers]
        if self._cautious or len(seen) < _FEW_TOKENS:  # So few say too little about the range.
            return self._per_token(x, evened)

        # A norm bounds its output, so one scale serves every token, and saves a pass over each layer's output.
        step = max(float(np.abs(_mixed(((seen - centre) * gain).T)).max()) / 127, _TINY)
        x = self.graph("QuantizeLinear", x, step, _ZERO)
        return [self._product(x, step, layer.weight, layer.bias) for layer in evened]

    def from_any(self, x: Value, layer: Linear) -> Value:
        return self._per_token(self._mix(x, len(layer.weight)), [layer])[0]

    def _mix(self, x: Value, width: int) -> Value:
        graph, hadamard = self.graph, _hadamard(width)
        return graph("Reshape", graph("MatMul", graph("Reshape", x, [-1, len(hadamard)]), hadamard), graph("Shape", x))

    def _per_token(self, x: Value, layers: list[Linear]) -> list[Value]:
        graph = self.graph
        peaks = graph("Max", graph("ReduceMax", x, [-1]), graph("Neg", graph("ReduceMin", x, [-1])), _TINY)
        steps = graph("Div", peaks, 127.0)
        row_steps = graph("Reshape", steps, [-1])
        zeros = graph("ConstantOfShape", graph("Shape", row_steps), value=numpy_helper.from_array(np.array([_ZERO])))
        rows = graph("QuantizeLinear", graph("Flatten", x, axis=2), row_steps, zeros, axis=0)
        x = graph("Reshape", rows, graph("Shape", x))
        return [
            graph("Add", graph("Mul", self._product(x, 1.0, layer.weight, ""), steps), layer.bias) for layer in layers
        ]

    def _product(self, x: Value, step: float, weight: np.ndarray, bias: np.ndarray | str) -> Value:
        """`x` holds mixed inputs as bytes, in units of `step` around `_ZERO`."""
        mixed = _mixed(weight)
        scale = _weight_scale(mixed)
        rounded = np.rint(mixed / scale).astype(np.int8)
        return self.graph("MatMulIntegerToFloat", x, rounded, step, scale, _ZERO, "", bias)


def _weight_scale(weight: np.ndarray) -> np.ndarray:
    """The step for each output's weights, at which even two neighbours together stay within a byte's range.

    Without VNNI, x86 adds two neighbouring products in 16 bits, and larger weights would overflow there. Keeping to
    this on every processor costs little, and makes one graph right on all of them.
    """
    pairs = np.abs(weight[0:-1:2] + weight[1::2])
    return np.maximum(np.maximum(np.abs(weight).max(axis=0), pairs.max(axis=0)) / 127, _TINY)


def _hadamard(width: int) -> np.ndarray:
    """The symmetric orthogonal matrix that mixes each group of channels, for the largest group that divides `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < math.gcd(width, _GROUP):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(len(matrix))


def _mixed(values: np.ndarray) -> np.ndarray:
    """Mixes the channels of [channels, n]."""
    hadamard = _hadamard(len(values))
    return (hadamard @ values.reshape(-1, len(hadamard), values.shape[1])).reshape(values.shape)


def _floored(spread: np.ndarray) -> np.ndarray:
    """A channel that was quiet on the calibration inputs may not be on others, so it is not amplified without bound."""
    return np.maximum(spread, max(np.median(spread) / 2, 1e-6))
