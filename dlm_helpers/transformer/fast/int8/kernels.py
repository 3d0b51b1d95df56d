"""Starting ONNX Runtime on a graph, and finding out which integer kernels are exact on this processor."""

from functools import cache
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto

from .operators import Graph


def start(serialized: bytes, matrices: dict[str, np.ndarray], threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The graph is written as it should run, and a rewrite could change the order of a sum.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would plan again for every new shape
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave their cores
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(matrix) for matrix in matrices.values()]
    options.add_external_initializers(list(matrices), values)
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def full_scale_product(unsigned_weights: bool) -> float:
    """The mean of 64 products of 1 and 1, with every byte at its largest."""
    graph = Graph(unsigned_weights)
    y = graph.product("x", 1.0, torch.ones(64, 64))
    runtime = start(graph.serialized({"x": TensorProto.FLOAT}, [y]), graph.matrices, threads=1)
    return float(runtime.run(None, {"x": np.ones((4, 64), np.float32)})[0].mean() / 64)


@cache
def signed_weights_saturate() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits, and silently clips. Unsigned weights avoid that."""
    return abs(full_scale_product(unsigned_weights=False) - 1) > 1e-3
