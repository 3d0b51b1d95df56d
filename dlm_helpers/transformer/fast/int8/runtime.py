"""What it takes to run a finished graph. Stored weights need only this, and not `onnx`, which is slow to import."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def cache_names(layers: int) -> list[str]:
    """Return the names of the caches (B, S, key heads * K). With "new_" before it, each is also an output."""
    return [f"{kind}{index}" for index in range(layers) for kind in ("keys", "values")]


def start(serialized: bytes, matrices: dict[str, np.ndarray] | Path, threads: int) -> Any:
    """Start ONNX Runtime on a graph, with its matrices in memory or each in a file of its name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The graph is written as it should run, and a rewrite could change the order of a sum.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would plan again for every new shape
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads leave their cores
    if isinstance(matrices, Path):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(matrices))
    else:
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(matrix) for matrix in matrices.values()]
        options.add_external_initializers(list(matrices), values)
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
