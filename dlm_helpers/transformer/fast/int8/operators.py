"""Writing an ONNX graph with integer products, and starting ONNX Runtime on it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor

from .runtime import start
from .weights import LARGEST, quantize

ZERO = 128  # the unsigned byte that stands for 0
CONTRIB_OPERATORS = {"MatMulIntegerToFloat", "QuickGelu"}  # operators that are not in the ONNX standard


class Graph:
    """Collects ONNX nodes, and refers to each value by its name. `matrices` holds the large constants."""

    def __init__(self, unsigned_weights: bool) -> None:
        self.unsigned_weights = unsigned_weights
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.matrices: dict[str, np.ndarray] = {}
        self.zero = self.constant(ZERO, np.uint8)

    def op(self, kind: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        output = name or f"{kind}{len(self.nodes)}"
        domain = "com.microsoft" if kind in CONTRIB_OPERATORS else ""
        self.nodes.append(helper.make_node(kind, inputs, [output], domain=domain, **attributes))
        return output

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def matrix(self, integers: np.ndarray) -> str:
        """Add a matrix that is handed to the runtime beside the graph, since the graph's own format ends at 2 GB."""
        name = f"matrix{len(self.matrices)}"
        kind = helper.np_dtype_to_tensor_dtype(integers.dtype)
        tensor = TensorProto(name=name, dims=integers.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=name)
        self.constants.append(tensor)
        self.matrices[name] = integers
        return name

    def reshape(self, x: str, *shape: int) -> str:
        """Reshape x, keeping each dimension that is given as 0."""
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        parts = [f"part{len(self.nodes)}.{index}" for index in range(len(sizes))]
        self.nodes.append(helper.make_node("Split", [x, self.constant(sizes, np.int64)], parts, axis=-1))
        return parts

    def product(self, x: str, limit: float, weight: Tensor, scale: str | None = None, name: str | None = None) -> str:
        """Compute x W^T in integers, for x within ±`limit`, and multiply the result by each token's `scale`."""
        integers, weight_scales = quantize(weight)
        stored = integers.numpy()
        weight_zero = ""
        if self.unsigned_weights:
            stored = stored.view(np.uint8) ^ ZERO
            weight_zero = self.zero
        rounded = self.op("QuantizeLinear", x, self.constant(limit / LARGEST), self.zero)
        scales = (scale or self.constant(1.0), self.constant(weight_scales * limit / LARGEST))
        return self.op("MatMulIntegerToFloat", rounded, self.matrix(stored), *scales, self.zero, weight_zero, name=name)

    def scaled_product(self, x: str, weight: Tensor) -> str:
        """Compute x W^T for x of any size. Each token is scaled by its own maximum, so no other token affects it."""
        largest = self.op("ReduceMax", self.op("Abs", x), self.constant([-1], np.int64))
        return self.product(self.op("Div", x, largest), 1.0, weight, scale=largest)

    def serialized(self, inputs: dict[str, int], outputs: Sequence[str]) -> bytes:
        graph = helper.make_graph(
            self.nodes,
            "pass",
            [helper.make_tensor_value_info(name, kind, None) for name, kind in inputs.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
            self.constants,
        )
        versions = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        return bytes(helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString())


def with_outputs(serialized: bytes, names: Sequence[str]) -> bytes:
    """Make more of a graph's values outputs. Joining two protobuf messages merges them."""
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    return serialized + bytes(ModelProto(graph=GraphProto(output=outputs)).SerializeToString())


def full_scale_product(unsigned_weights: bool) -> float:
    """Return the mean of 64 products of 1 and 1, computed with every byte at its largest."""
    graph = Graph(unsigned_weights)
    y = graph.product("x", 1.0, torch.ones(64, 64))
    runtime = start(graph.serialized({"x": TensorProto.FLOAT}, [y]), graph.matrices, threads=1)
    return float(runtime.run(None, {"x": np.ones((4, 64), np.float32)})[0].mean() / 64)


@cache
def signed_weights_saturate() -> bool:
    """Return whether signed weights clip, as on x86 without VNNI, which adds pairs of products in 16 bits."""
    return abs(full_scale_product(unsigned_weights=False) - 1) > 1e-3
