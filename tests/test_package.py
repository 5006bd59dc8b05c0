import ast
import graphlib
import importlib
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, TRANSFORMER, command, losses

from extras.hf.tokenizer import in_hf_format
from loading.tokenizers import load_tokenizer
from support.errors import UserError

SCRIPTS = {"train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"}
REFERENCES = {"transformers", "peft", "trl", "accelerate", "bitsandbytes"}
WRAPPER = "extras.hf.in_transformers"  # runs only in the transformers of whoever loads an export
FOLDERS = {"support": 0, "recipes": 1, "loading": 2, "extras": 2}
LAYERS = FOLDERS | dict.fromkeys(["model", "ultron", "latent_attention", "repeated", "looped_qwen", "tasks"], 1)
LAYERS |= {"configurator": 2} | dict.fromkeys([*SCRIPTS, "looplab", "__main__"], 3)
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
}


def imports(module, inside_functions=True):
    """The modules that a file imports, also under TYPE_CHECKING."""
    tree, found = ast.parse(FILES[module].read_bytes()), set()
    for node in ast.walk(tree) if inside_functions else tree.body:
        for name in (alias.name for alias in node.names) if isinstance(node, ast.Import | ast.ImportFrom) else []:
            source = getattr(node, "module", name)
            assert not name.startswith("_"), f"{module} imports the private name {name}"
            found.add(f"{source}.{name}" if f"{source}.{name}" in FILES else source)
    return found


def top(module):
    return module.partition(".")[0]


def test_a_file_imports_only_from_its_own_layer_or_a_lower_one():
    graph = {module: {name for name in imports(module) if name in FILES} for module in FILES}
    upwards = [(a, b) for a in graph for b in graph[a] if LAYERS[top(b)] > LAYERS[top(a)]]
    assert upwards == []
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a circle


def test_only_what_needs_the_extras_imports_them_at_once_and_nothing_imports_a_reference():
    for module in FILES:
        allowed = {"transformers"} if module == WRAPPER else set()
        assert {*map(top, imports(module))} & REFERENCES <= allowed and WRAPPER not in imports(module), module
        needs_them = top(module) in ("extras", "sft_lora", "export", "plot", "sweep")
        assert needs_them or "extras" not in map(top, imports(module, inside_functions=False)), module


@pytest.mark.slow
def test_the_quickstart_needs_no_extras_on_one_rank_or_two(corpus):
    for path in [*FILES.values(), ROOT / "config/quickstart.py"]:
        copy = Path("fork", path.relative_to(ROOT))
        if "extras" not in copy.parts:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())
    flags = ["config/quickstart.py", f"--data={corpus}", "--max_steps=2", "--warmup_steps=1", "--seq_len=16"]
    program = f"""
import eval, sample, train
train.main({flags})
sample.main(["--model=runs/quickstart", "--prompt=the loop", "--max_new_tokens=3"])
eval.main(["--model=runs/quickstart", "--n_loops=1,2"])
eval.main(["--model=runs/quickstart", "--trace=True", "--data={corpus}"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd="fork", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("finished runs/quickstart", "the loop", "n_loops 2 | loss", "stopped"))
    subprocess.run(command(Path("fork/train.py").resolve(), *flags, "--out_dir=two", ranks=2), cwd="fork", check=True)
    assert losses("fork/two") == pytest.approx(losses("fork/runs/quickstart"), abs=0.01)


def test_the_packages_path_gives_the_very_module():
    assert importlib.import_module("looplab.support.generate") is importlib.import_module("support.generate")
    assert importlib.import_module("looplab.ultron") is importlib.import_module("ultron")
    with pytest.raises(ModuleNotFoundError, match="looplab.nothing"):
        importlib.import_module("looplab.nothing")


def test_version_1_of_tokenizers_is_not_installed_and_is_refused_by_name(monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(each.startswith("tokenizers") and each.endswith("<1") for each in extras["hf"])
    in_hf_format(load_tokenizer("bytes")).save(Path("saved"))
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    for use in (lambda: in_hf_format(load_tokenizer("bytes")), lambda: load_tokenizer("saved")):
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
    assert "unknown option 'lr'" in str(error)
"""
    done = python("-c", program)
    assert (done.returncode, done.stdout) == (0, "(1, 1, 3, 256) 5\nmy own train.py\n"), done.stderr
    assert "`import model` gives looplab's" in done.stderr
    assert "another is already imported" in python("-c", "import model, looplab").stderr
    assert python("-m", "looplab", "--help", path=ROOT).stdout.startswith("usage: looplab")


def test_every_package_that_we_import_is_declared_with_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group]
    declared = {each.partition(">=")[0].replace("-", "_") for each in project["dependencies"] + extras}
    imported = {top(name) for module in FILES.keys() - {WRAPPER} for name in imports(module)}
    assert imported - LAYERS.keys() - sys.stdlib_module_names <= declared
    assert all(">=" in each for each in project["dependencies"] + extras)
