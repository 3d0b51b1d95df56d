import os
import random
from functools import cache

import pytest
import torch
from helpers import KINDS, PROSE, TINY
from hypothesis import settings

import dlm_helpers as dlm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # at these sizes a second thread only waits
os.environ["OMP_NUM_THREADS"] = "1"  # in the processes that tests start, too
SLOWEST_FIRST = ("test_notebooks", "test_compiled", "test_rows", "test_real_weights", "test_model", "test_cli")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker and its fixtures, but each notebook goes to whichever worker is free."""
    items.sort(key=lambda item: (*SLOWEST_FIRST, item.path.stem).index(item.path.stem))
    for item in items:
        if item.path.stem != "test_notebooks":
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(autouse=True)
def seeded():
    """A test's random weights and inputs depend neither on the process nor on the tests that ran before it."""
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text(PROSE, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def run_folders(book, tmp_path_factory):
    """A short finished run of each kind of model. Copy one before changing it."""
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        dlm.train(book, steps=40, out=folder, **KINDS[kind], **TINY)
    return folders


@pytest.fixture(scope="session")
def models(run_folders):
    return {objective: dlm.load(folder, "cpu") for objective, folder in run_folders.items()}


@pytest.fixture(scope="session")
def programs():
    return dlm.load("programs", "cpu")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A published family's name -> its folder, and the same model in transformers. Copy a folder before changing it."""
    from published import save_published

    @cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_published(folder, family)

    return saved
