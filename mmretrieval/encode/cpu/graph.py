"""A small way to write ONNX graphs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mmretrieval.encode.cpu.weights import Linear, Norm

Value = str
"""The name of a tensor in the graph."""

_CONTRIB = ("MatMulIntegerToFloat", "QuickGelu")
_INLINE_BYTES = 1024
_ALIGNMENT = 1 << 16  # Weights are mapped from their file at multiples of this.


class Graph:
    """Collects operators. Large constants go straight into a file beside the graph, so none is held twice."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._weights = file.with_suffix(".weights")
        self._weights.write_bytes(b"")
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._constants: list[onnx.TensorProto] = []

    def input(self, dtype: type, shape: list[int | str]) -> Value:
        self._inputs.append(
            helper.make_tensor_value_info("input", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
        )
        return "input"

    def norm(self, x: Value, norm: Norm | None) -> Value:
        return self("LayerNormalization", x, norm.scale, norm.shift, epsilon=norm.epsilon) if norm else x

    def linear(self, x: Value, layer: Linear) -> Value:
        return self("Add", self("MatMul", x, layer.weight), layer.bias)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Adds an operator. An input that is not a `Value` becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        output = f"{operator}_{len(self._nodes)}"
        domain = "com.microsoft" if operator in _CONTRIB else ""
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def save(self, outputs: list[Value], facts: dict[str, str]) -> None:
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self._nodes, "tower", self._inputs, results, self._constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        helper.set_model_props(model, facts)
        self._file.write_bytes(model.SerializeToString())

    def _constant(self, array: np.ndarray) -> Value:
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        name = f"constant_{len(self._constants)}"
        if array.nbytes <= _INLINE_BYTES or array.ndim < 2:
            self._constants.append(numpy_helper.from_array(array, name))
            return name
        with self._weights.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = {"location": self._weights.name, "offset": file.tell(), "length": array.nbytes}
            file.write(np.ascontiguousarray(array).data)
        tensor = onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()],
        )
        self._constants.append(tensor)
        return name
