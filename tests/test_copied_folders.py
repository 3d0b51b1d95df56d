"""Each folder that promises to work alone does a real job in an empty project, under another name."""

import shutil

import pytest
from helpers import run_python

from dlm_helpers.common.shipped import PACKAGE

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["dlm_helpers", "tokenizers", "safetensors", "matplotlib", "filelock"]))
import torch
from borrowed import *
torch.manual_seed(0)
"""
JOBS = {
    "diffusion": """
logits = torch.zeros(3, requires_grad=True)
def network(tokens, attention="causal", positions=None, select=None, t=None):
    return logits.expand(int(select.sum()), 3)
x0, generator = torch.tensor([[0, 1, 1, 1, 1]] * 64), torch.Generator().manual_seed(0)
for loss in (ar_loss, mdlm_loss, sedd_loss, block_loss, joint_loss, editing_loss):
    (gradient,) = torch.autograd.grad(loss(network, Batch(x0, x0 > 0, mask_id=3, end_id=2), generator), logits)
    assert gradient[1] < 0 < gradient[0], loss
assert shuffles(3).denoise(torch.tensor([[2, 3, 0]]))[0, 1].exp().tolist() == [0, 1, 0]
""",
    "transformer": """
network = Transformer(TransformerConfig(vocab_size=9)).requires_grad_(False)
session = Runner(network).open(1, 4)
session([[1, 2, 3]], [0])
torch.testing.assert_close(session([[4]], [3])[0, 0], network(torch.tensor([[1, 2, 3, 4]]))[0, -1])
""",
    "decoding": """
class Counter:
    context = 9
    def denoise(self, xt):
        return 20 * torch.eye(9)[: xt.shape[1]].expand(len(xt), -1, -1)
for decoder in (Diffusion(cache=False, rule=top_margin(2)), Editing(cache=False), Remasking(steps=4)):
    assert decode(Counter(), decoder, [[0, 1]], 5, Sampler(mask_id=9))[0].tokens == [2, 3, 4, 5, 6]
""",
}


@pytest.mark.parametrize("folder", JOBS)
def test_a_copied_folder_works_alone(folder, tmp_path):
    shutil.copytree(PACKAGE / folder, tmp_path / "borrowed")
    assert run_python(f"{ALONE}{JOBS[folder]}print('done')", cwd=tmp_path).stdout == "done\n"
