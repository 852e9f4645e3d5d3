"""Linear layers in floating point. They hold nearly all of a tower's work, and `int8` has the quick ones."""

from mmretrieval.encode.cpu.graph import Graph, Value
from mmretrieval.encode.cpu.weights import Linear, Norm


class Dense:
    """Writes layers over [batch, tokens, inputs] into a graph. There is a method for each kind of input."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.normed: list[Value] = []
        """The output of each norm in `from_norm`, in order, for calibration."""

    def from_norm(self, x: Value, norm: Norm, *layers: Linear) -> list[Value]:
        """Normalises `x`, and applies each layer to the result."""
        self.normed.append(self.graph.norm(x, norm))
        return [self.graph.linear(self.normed[-1], layer) for layer in layers]

    def from_any(self, x: Value, layer: Linear) -> Value:
        return self.graph.linear(x, layer)
