import ast
import graphlib
import importlib
import os
import pickle
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, TRANSFORMER

from support.data.tokenizer import load_tokenizer
from support.errors import UserError

SCRIPTS = {"train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"}
REFERENCES = {"transformers", "peft", "trl", "accelerate", "bitsandbytes"}
WRAPPER = "support.published.in_transformers"  # runs only in the transformers of whoever loads an export
UNDER_THE_MODELS = ["kernels", "cpu_kernels", "cache", "loop", "tracing", "positions", "model_config"]
UNDER_THE_MODELS += ["latent_attention", "board", "board_attention", "sudoku"]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/**/*.py")]
}


def imports(module):
    """The modules that a file imports when it runs, inside functions too."""
    tree = ast.parse(FILES[module].read_bytes())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    found = set()
    for node in ast.walk(tree):
        for name in (alias.name for alias in node.names) if isinstance(node, ast.Import | ast.ImportFrom) else []:
            source = getattr(node, "module", name)
            found.add(f"{source}.{name}" if f"{source}.{name}" in FILES else source)
    return found


def layer(module):
    folders = ["support.published.", "support.data.", "support.runs."]
    return next((i for i, folder in enumerate(folders, start=1) if module.startswith(folder)), 0)


def test_what_may_import_what():
    graph = {module: imports(module) for module in FILES}
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a cycle
    for module, imported in graph.items():
        allowed = {"transformers"} if module == WRAPPER else set()
        assert {name.partition(".")[0] for name in imported} & REFERENCES <= allowed and WRAPPER not in imported, module
        assert imported & SCRIPTS <= ({"train"} if module in ("sft_lora", "prepare_data", "sweep") else set()), module
        assert not module.startswith("support") or max(map(layer, imported), default=0) <= layer(module), module
    for module in ("model", "ultron", "looped_qwen", "repeated", "tasks", *(f"support.{m}" for m in UNDER_THE_MODELS)):
        outside = {
            name for name in graph[module] if name.partition(".")[0] not in {"torch", "numpy", *sys.stdlib_module_names}
        }
        assert outside <= {"model", *(f"support.{name}" for name in UNDER_THE_MODELS)}, module


def test_an_old_path_and_the_packages_path_give_the_very_module():
    chat = importlib.import_module("support.data.chat")
    assert importlib.import_module("support.chat") is importlib.import_module("looplab.support.chat") is chat
    assert pickle.loads(b"csupport.chat\nChat\n.") is chat.Chat and chat.__name__ == "support.data.chat"
    assert importlib.import_module("looplab.ultron") is importlib.import_module("ultron")
    with pytest.raises(ModuleNotFoundError, match="looplab.nothing"):
        importlib.import_module("looplab.nothing")


def test_version_1_of_tokenizers_is_not_installed_and_is_refused_by_name(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "tokenizers<1" in extras["hf"]
    load_tokenizer("bytes").published().save(Path("saved"))
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    for use in (load_tokenizer("bytes").published, lambda: load_tokenizer("saved")):
        with pytest.raises(UserError, match='1.0.1 is installed: pip install "tokenizers<1"'):
            use()


@pytest.mark.slow
def test_the_wheel_installs_one_name_and_needs_only_the_core_packages(corpus):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:  # which was built from the sdist
        files = {name for name in wheel.namelist() if "dist-info" not in name and "/config/" not in name}
        ours = {path.relative_to(ROOT).as_posix().replace("looplab.py", "__init__.py") for path in FILES.values()}
        assert files == {f"looplab/{name}" for name in ours}
        wheel.extractall("site")
    for name in [*REFERENCES, "safetensors", "tokenizers", "matplotlib", "lm_eval"]:
        Path(f"site/{name}.py").write_text("raise ImportError('not installed')")

    def python(*arguments, path="site"):
        env = os.environ | {"PYTHONPATH": str(path)}
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)

    Path("model.py").write_text("class GPT: ...")  # as in a fork of nanoGPT
    Path("train.py").write_text("print('my own train.py')")
    training = python("-m", "looplab", "train", "config/shakespeare_cpu.py", *TRANSFORMER, f"--data={corpus}")
    assert "finished runs/shakespeare_cpu" in training.stdout
    assert "pip install matplotlib" in python("-m", "looplab", "plot", "runs/shakespeare_cpu").stderr
    program = """
import looplab
model, tokenizer = looplab.load("runs/shakespeare_cpu")
print(tuple(model.trace(tokenizer.prompt("the")).logits.shape), len(looplab.generate(model, tokenizer, "the", 5)))
from looplab.ultron import Ultron
import ultron, train
assert Ultron is ultron.Ultron
try:
    looplab.load("runs/shakespeare_cpu", lr=1)
except Exception as error:
    assert "an option of train.py" in str(error)
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout) == (0, "(1, 1, 3, 256) 5\nmy own train.py\n"), done.stderr
    assert "`import model` gives looplab's" in done.stderr
    assert "another is already imported" in python("-c", "import model, looplab").stderr
    assert python("-m", "looplab", "--help", path=ROOT).stdout.startswith("usage: looplab")
