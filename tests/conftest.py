import gc
import os
import signal
import sys

gc.disable()  # until the imports are done: they make millions of objects, and no garbage
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests' tensors are tiny, and pytest runs a worker on each core
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or the compiler first builds a probe for each instruction set
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
if "LOOPLAB_DATA" not in os.environ:
    os.environ["HF_HUB_OFFLINE"] = "1"
# The tests are for a CPU, unless the command names test_cuda.py. Workers and subprocesses inherit the choice.
names_the_gpus_tests = any("test_cuda.py" in word for word in sys.argv if not word.startswith("-"))
if not names_the_gpus_tests and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

import pytest
import torch
from helpers import ULTRON_MOE, pretrain, prose

from support import archs


def pytest_collection_modifyitems(items):
    """The tests that start ranks take longest, and should not be left for the end."""
    items.sort(key=lambda item: item.path.name != "test_distributed.py")


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()


def pytest_sessionfinish():
    gc.freeze()  # or Python takes seconds to exit


@pytest.fixture(scope="session", autouse=True)
def without_waiting_for_the_disk_or_git(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        patch.setattr("support.record._ROOT", tmp_path_factory.mktemp("no_git"))
        yield


@pytest.fixture(scope="session", autouse=True)
def without_mps():
    """Our scripts never choose it by themselves, but the libraries that we compare with do."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (torch.mps, torch.backends.mps):
            patch.setattr(module, "is_available", lambda: False)
        yield


@pytest.fixture(scope="session", autouse=True)
def with_one_scratch_folder_for_the_code_of_exports(tmp_path_factory):
    os.environ["HF_MODULES_CACHE"] = folder = str(tmp_path_factory.mktemp("modules"))
    if loader := sys.modules.get("transformers.dynamic_module_utils"):
        loader.HF_MODULES_CACHE = folder


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def forgetting_models_from_files():
    yield
    for name in [name for name in archs.ARCHS if archs.is_a_file(name)]:
        sys.modules.pop(archs.ARCHS.pop(name)[0], None)
    sys.modules.pop("shared_block", None)
    archs.FILES.clear()
    archs.NAMED.clear()


@pytest.fixture
def with_signals_as_in_a_terminal():
    """A shell's `&` ignores SIGINT, and nohup ignores SIGHUP. The tests, and the scripts they start, inherit that."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    inherited = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in inherited.items():
        signal.signal(number, handler)


@pytest.fixture
def fresh_compiler():
    """With no graph from another test. Gives the compiler's counts of graphs and of breaks."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    yield torch._dynamo.utils.counters
    torch.compiler.reset()


@pytest.fixture
def few_validation_problems(monkeypatch):
    monkeypatch.setattr("extras.puzzles.opening._VAL_PROBLEMS", 16)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(prose(1200), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def trained_ultron(corpus, tmp_path_factory):
    """With experts, and tokens that halt at different loops."""
    folder = tmp_path_factory.mktemp("trained")
    flags = ["--max_steps=30", "--lr=2e-2", "--eval_interval=10", "--act_threshold=0.5", f"--data_dir={folder}"]
    return pretrain(corpus, ULTRON_MOE, *flags, out=folder / "run")
