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
from helpers import ROOT, TRANSFORMER

from support.data.tokenizer import load_tokenizer
from support.errors import UserError
from support.hf.tokenizer import in_hf_format

SCRIPTS = {"train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"}
REFERENCES = {"transformers", "peft", "trl", "accelerate", "bitsandbytes"}
WRAPPER = "support.hf.in_transformers"  # runs only in the transformers of whoever loads an export
UNDER_THE_MODELS = ["kernels", "cpu_kernels", "attention", "cache", "tracing", "positions", "board", "errors"]
UNDER_THE_MODELS += ["board_attention", "carrying", "shrinking", "figures"]
OPTIONAL = ("support.chat", "support.puzzles", "support.hf")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("recipes/*.py"), *ROOT.glob("support/**/*.py")]
}


def imports(module, inside_functions):
    """The modules that a file imports when it runs."""
    tree = ast.parse(FILES[module].read_bytes())
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    found = set()
    for node in ast.walk(tree) if inside_functions else tree.body:
        for name in (alias.name for alias in node.names) if isinstance(node, ast.Import | ast.ImportFrom) else []:
            source = getattr(node, "module", name)
            assert not name.startswith("_"), f"{module} imports the private name {name}"
            found.add(f"{source}.{name}" if f"{source}.{name}" in FILES else source)
    return found


def test_what_may_import_what():
    graph = {module: imports(module, inside_functions=False) for module in FILES}
    graphlib.TopologicalSorter(graph).prepare()  # raises if there is a cycle
    for module in FILES:
        imported, allowed = imports(module, inside_functions=True), {"transformers"} if module == WRAPPER else set()
        assert {name.partition(".")[0] for name in imported} & REFERENCES <= allowed and WRAPPER not in imported, module
        trains = module in ("sft_lora", "prepare_data", "sweep", "support.runs.sweep_plan")
        assert imported & SCRIPTS <= ({"train"} if trains else set()), module
        may_need_them = module.startswith(OPTIONAL) or module in ("sft_lora", "export", "support.harness")
        assert may_need_them or not any(name.startswith(OPTIONAL) for name in graph[module]), module
    under = {"model", *(f"support.{name}" for name in UNDER_THE_MODELS)}
    for module in ("ultron", "looped_qwen", "repeated", "tasks", *under):
        libraries = {"torch", "numpy", *sys.stdlib_module_names}
        assert {name for name in graph[module] if name.partition(".")[0] not in libraries} <= under, module


@pytest.mark.slow
def test_the_quickstart_needs_none_of_the_optional_folders(corpus):
    for path in [*FILES.values(), ROOT / "config/quickstart.py"]:
        copy = Path("fork", path.relative_to(ROOT))
        if copy.parent.name not in ("chat", "puzzles", "hf"):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())
    program = f"""
import eval, sample, train
train.main(["config/quickstart.py", "--data={corpus}", "--max_steps=2", "--warmup_steps=1", "--seq_len=16"])
sample.main(["--model=runs/quickstart", "--prompt=the loop", "--max_new_tokens=3"])
eval.main(["--model=runs/quickstart", "--n_loops=1,2"])
eval.main(["--model=runs/quickstart", "--trace=True", "--data={corpus}"])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd="fork", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("finished runs/quickstart", "the loop", "n_loops 2 | loss", "stopped"))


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
    imported = {
        name.partition(".")[0] for module in FILES.keys() - {WRAPPER} for name in imports(module, inside_functions=True)
    }
    assert imported - {name.partition(".")[0] for name in FILES} - sys.stdlib_module_names <= declared
    assert all(">=" in each for each in project["dependencies"] + extras)
