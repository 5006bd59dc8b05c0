import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests' tensors are tiny, and pytest runs a worker on each core
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")  # or the compiler first builds a probe for each instruction set
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
if "LOOPLAB_DATA" not in os.environ:
    os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
from helpers import prose


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "prose.txt"
    path.write_text(prose(3000), encoding="utf-8")
    return path
