import errno
import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import TINY

import dlm_helpers as dlm
from dlm_helpers.common import files
from dlm_helpers.training.recipe import SIZES
from dlm_helpers.training.trainer import ModelTrainer
from dlm_helpers.transformer import Transformer, TransformerConfig

SHAPE = {name: TINY[name] for name in ("size", "context", "vocab_size", "batch_size")}


def state_of(folder):
    return files.read_tensors(folder / "resume.safetensors")[0]


def test_a_step_averages_batches_that_have_their_own_examples_and_noise(book):
    def trainer(count):
        return ModelTrainer(dlm.Recipe(file=str(book), steps=1, accumulate=count, **SHAPE), torch.device("cpu"))

    whole, parts = trainer(2), trainer(1)
    losses = [sum(parts.batch_losses(number)) for number in range(2)]
    (sum(losses) / 2).backward()
    assert losses[0] != losses[1] and whole.compute_gradient().item() == pytest.approx(sum(losses).item() / 2)
    torch.testing.assert_close(
        *([weight.grad for weight in each.state.network.parameters()] for each in (whole, parts))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback interface")
def test_two_ranks_continue_a_run_of_one_to_the_same_weights(book, tmp_path, monkeypatch):
    settings = {"steps": 10, "accumulate": 2, "device": "cpu", **SHAPE}
    alone = dlm.train(book, out=tmp_path / "one", progress=False, **settings)
    interrupt_at(monkeypatch, ModelTrainer, "step", 4, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        dlm.train(book, out=tmp_path / "two", progress=False, **settings)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if name != "accumulate"]
    command = [sys.executable, *launch, "-m", "dlm_helpers", "train", str(book), f"--out={tmp_path / 'two'}", *flags]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0 and done.stdout.count("Saved in") == 1, done.stderr
    torch.testing.assert_close(state_of(tmp_path / "two"), state_of(tmp_path / "one"))
    assert dlm.load(tmp_path / "two").training["positions"] == alone.training["positions"]


def interrupt_at(monkeypatch, owner, name, call, error):
    real, calls = getattr(owner, name), []

    def failing(*arguments):
        if calls.append(1) or len(calls) == call:
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize("call", [1, 2, 4, 5, 8])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_full_disk_or_an_interruption_in_any_file_leaves_a_run_that_resumes(book, tmp_path, monkeypatch, call, error):
    settings = {"objective": "ar", "steps": 3, **TINY}
    dlm.train(book, out=tmp_path / "whole", **settings)
    interrupt_at(monkeypatch, files.os, "fsync", call, error)
    with pytest.raises(type(error)):
        dlm.train(book, out=tmp_path / "cut", **settings)
    assert not list((tmp_path / "cut").glob("*.partial"))
    dlm.train(book, out=tmp_path / "cut", **settings)
    torch.testing.assert_close(state_of(tmp_path / "cut"), state_of(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize("size", ["10m", "40m", "125m"])
def test_a_size_has_about_the_parameters_of_its_name(size):
    with torch.device("meta"):
        network = Transformer(TransformerConfig(vocab_size=1024, **SIZES[size]), seed=None)
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(int(size[:-1]) * 1e6, rel=0.11)


@pytest.mark.parametrize("settings", [{"context": 10**6}, {"batch_size": 10**6}, {"context": 8192, "batch_size": 128}])
def test_what_is_past_the_limits_is_refused_before_the_data_is_read(settings):
    with pytest.raises(ValueError, match="can be at most"):
        dlm.train("missing.txt", **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets a limit on the size of files")
def test_a_state_that_does_not_fit_on_the_disk_leaves_the_one_before(tmp_path):
    import resource

    files.write_tensors(path := tmp_path / "state", {"a": torch.ones(2)}, {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="could not write"):
            files.write_tensors(path, {"a": torch.ones(2**21)}, {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and files.read_tensors(path)[0]["a"].tolist() == [1, 1]
