"""One pass of the backbone as an ONNX graph. It follows `Layer.forward` step by step.

No operation lets a token's result depend on the other tokens of its pass: integer products are exact, scales are by
token, and sums of floats keep one order. So a verified draft gives exactly the text of one token a pass.
That order is ONNX Runtime's own, so the tests check it.

Shapes: B rows, L tokens, S cache slots, D width, K head width, N tokens whose logits are wanted.
"""

from typing import cast

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from ... import Transformer
from ...backbone import Layer
from .operators import Graph
from .runtime import cache_names
from .weights import RotatedLayer, block_of, from_stream, hadamard, rotate_stream

NORMAL_LIMIT = 4.0  # a rotated vector with a root mean square of 1 is nearly normal, so it seldom passes this
INPUTS = {
    "embedded": TensorProto.FLOAT,  # (B, L, D)
    "cos": TensorProto.FLOAT,  # (B, L, K / 2), for rotary positions
    "sin": TensorProto.FLOAT,
    "sees": TensorProto.FLOAT,  # (B, 1, L, S): 0 where a query sees a key, and otherwise -inf
    "starts": TensorProto.INT64,  # (B,): the slot of each row's first token
    "wanted": TensorProto.INT64,  # (N, 2): rows and columns
}


class PassGraph(Graph):
    """Builds the graph, whose outputs are `logits` (N, V) and the caches. `layerN` names a layer's rotated output."""

    def __init__(self, network: Transformer, unsigned_weights: bool) -> None:
        super().__init__(unsigned_weights)
        config = self.config = network.config
        self.no_gain = self.constant(np.ones(config.width))
        x = self.op("MatMul", "embedded", self.constant(rotate_stream(torch.eye(config.width))))
        for index, layer in enumerate(network.layers):
            rotated = RotatedLayer.of(cast(Layer, layer))
            x = self.op("Add", x, self.attention(x, rotated, index))
            x = self.op("Add", x, self.swiglu(x, rotated), name=f"layer{index}")
        output_weight = from_stream(network.output_weight, network.final_norm)
        self.normed_product(self.op("GatherND", x, "wanted"), output_weight, name="logits")

        caches = cache_names(config.layers)
        self.inputs = INPUTS | dict.fromkeys(caches, TensorProto.FLOAT)
        self.outputs = ["logits", *(f"new_{name}" for name in caches)]

    def normed_product(self, x: str, weight: Tensor, name: str | None = None) -> str:
        normed = self.op("RMSNormalization", x, self.no_gain, epsilon=self.config.norm_eps)
        return self.product(normed, NORMAL_LIMIT, weight, name=name)

    def normed_heads(self, x: str, gain: Tensor) -> str:
        heads = self.reshape(x, 0, 0, -1, len(gain))
        normed = self.op("RMSNormalization", heads, self.constant(gain.float()), epsilon=self.config.norm_eps)
        return self.reshape(normed, 0, 0, -1)

    def attention(self, x: str, layer: RotatedLayer, index: int) -> str:
        config = self.config
        qkv = self.normed_product(x, layer.qkv)
        if layer.qkv_bias is not None:
            qkv = self.op("Add", qkv, self.constant(layer.qkv_bias))
        q, k, v = self.split(qkv, config.qkv_widths)
        if layer.q_norm is not None and layer.k_norm is not None:
            q = self.normed_heads(q, layer.q_norm)
            k = self.normed_heads(k, layer.k_norm)
        q = self.op("RotaryEmbedding", q, "cos", "sin", num_heads=config.heads)
        k = self.op("RotaryEmbedding", k, "cos", "sin", num_heads=config.kv_heads)
        keys = self.op("TensorScatter", f"keys{index}", k, "starts", name=f"new_keys{index}")
        values = self.op("TensorScatter", f"values{index}", v, "starts", name=f"new_values{index}")
        mixed = self.op("Attention", q, keys, values, "sees", q_num_heads=config.heads, kv_num_heads=config.kv_heads)
        return self.scaled_product(mixed, layer.attention_out)

    def swiglu(self, x: str, layer: RotatedLayer) -> str:
        width = self.config.mlp_width
        gate, up = self.split(self.normed_product(x, layer.gate_up), [width, width])
        inner = self.op("Mul", self.op("QuickGelu", gate, alpha=1.0), up)  # with this alpha, it is SiLU
        blocks = self.reshape(inner, 0, 0, -1, block_of(width))
        rotated = self.op("MatMul", blocks, self.constant(hadamard(block_of(width))))
        return self.scaled_product(self.reshape(rotated, 0, 0, width), layer.down)
