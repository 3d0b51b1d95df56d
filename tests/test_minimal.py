"""`minimal.py` is the package's masked diffusion, written out again."""

import shutil

import pytest
import torch
from helpers import PROSE, run_python

from dlm_helpers import minimal
from dlm_helpers.decoding import Diffusion, Sampler, as_denoiser, decode
from dlm_helpers.diffusion import Batch, MarkovChain, as_network, mdlm_loss, objectives


@pytest.fixture
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield minimal.make_denoiser(width=16, layers=2, heads=2)


def test_its_loss_and_gradient_are_the_packages_under_the_same_noise(network, monkeypatch):
    x0, t, read = torch.randint(256, (4, 12)), torch.tensor([0.2, 0.5, 0.7, 1.0]), []
    ours = minimal.diffusion_loss(lambda xt: read.append(xt) or network(xt), x0, t)
    monkeypatch.setattr(objectives, "stratified_times", lambda *_: t.double())
    monkeypatch.setattr(objectives, "add_masks", lambda *_: (read[0], read[0] == minimal.MASK))
    theirs = mdlm_loss(as_network(network), Batch.of(x0, minimal.MASK), torch.Generator())
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(network.parameters())) for loss in (ours, theirs)))


def test_with_a_perfect_denoiser_the_mean_of_its_loss_is_the_true_likelihood(monkeypatch):
    chain = MarkovChain(torch.tensor([0.3, 0.7]), torch.tensor([[0.9, 0.1], [0.4, 0.6]]), length=3)
    monkeypatch.setattr(minimal, "MASK", chain.mask_id)
    x0, count = torch.tensor([[0, 0, 1]]), 40_000
    with torch.random.fork_rng():
        torch.manual_seed(0)
        loss = minimal.diffusion_loss(chain.denoise, x0.expand(count, -1), (torch.arange(count) + 0.5) / count)
    assert 3 * float(loss) == pytest.approx(-float(chain.log_probability(x0)), rel=0.03)


def test_its_sampler_writes_the_packages_text_in_as_many_passes(monkeypatch):
    chain = MarkovChain(torch.ones(4), torch.eye(4).roll(1, 1) + 0.03, length=12)
    monkeypatch.setattr(minimal, "MASK", chain.mask_id)
    counts = []
    for threshold in (0.0, 0.6, 0.8, 0.9, 0.97, 1.0):
        text, passes = minimal.sample(chain.denoise, torch.tensor([2, 0] + [chain.mask_id] * 10), threshold, 0)
        decoder = Diffusion(threshold=threshold)
        (row,) = decode(as_denoiser(chain.denoise, 12), decoder, [[2, 0]], 10, Sampler(mask_id=chain.mask_id))
        assert (text.tolist(), passes) == ([2, 0, *row.tokens], row.passes)
        counts.append(passes)
    assert counts[0] == 1 and counts[-1] == 10 and len(set(counts)) > 2


def test_copied_alone_it_trains_and_prints_samples(tmp_path):
    shutil.copy(minimal.__file__, tmp_path)
    (tmp_path / "book.txt").write_text(PROSE, encoding="utf-8")
    code = "import runpy, sys; sys.modules['dlm_helpers'] = None; runpy.run_path('minimal.py', run_name='__main__')"
    lines = run_python(code, "book.txt", "--steps", 30, "--length", 8, cwd=tmp_path, PYTHONUTF8="1").stdout.splitlines()
    assert float(lines[0].split()[2]) < 4 and len(lines) == 5  # a blind guess takes 5.5 nats
    assert "is not a file" in run_python(code, "none.txt", cwd=tmp_path, check=False).stderr
