from contextvars import copy_context
from types import SimpleNamespace

import pytest
import torch

from dlm_helpers.transformer.attention import fused_attention, shapes_are_few


@pytest.mark.parametrize(
    ("training", "capturing", "uses_cudnn"), [(False, False, False), (True, False, True), (False, True, True)]
)
def test_only_eager_decoding_avoids_cudnn_and_the_setting_is_put_back(monkeypatch, training, capturing, uses_cudnn):
    enabled = torch.backends.cuda.cudnn_sdp_enabled
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda *_, **__: enabled())
    q, context = SimpleNamespace(is_cuda=True, requires_grad=training), copy_context()
    context.run(shapes_are_few.set, capturing)
    assert context.run(fused_attention, q, q, q, None, False, False) == uses_cudnn and enabled()
