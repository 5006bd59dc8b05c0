import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import ROOT, TRANSFORMER

SCRIPTS = {"train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot"}
REFERENCES = {"transformers", "peft", "trl", "accelerate", "bitsandbytes"}


def imports(path):
    nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {(getattr(node, "module", None) or node.names[0].name).partition(".")[0] for node in nodes}


def test_what_may_import_what():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("support/*.py")]:
        assert not imports(path) & (REFERENCES | SCRIPTS if path.parent.name == "support" else REFERENCES), path
    for name in ("model.py", "ultron.py", "looped_qwen.py"):
        assert imports(ROOT / name) <= {"torch", "model", "math", "dataclasses", "typing", "collections"}


def test_the_wheel_installs_one_name_and_needs_only_the_core_packages(corpus):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:  # which was built from the sdist
        assert {name.partition("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"looplab"}
        assert {f"looplab/{path.name}" for path in ROOT.glob("*.py")} < set(wheel.namelist())
        wheel.extractall("site")
    for name in [*REFERENCES, "safetensors", "tokenizers", "matplotlib", "lm_eval"]:
        Path(f"site/{name}.py").write_text("raise ImportError('not installed')")

    def looplab(*arguments):
        env = os.environ | {"PYTHONPATH": "site"}
        return subprocess.run([sys.executable, "-m", "looplab", *arguments], env=env, capture_output=True, text=True)

    assert (
        "finished runs/shakespeare_cpu"
        in looplab("train", "config/shakespeare_cpu.py", *TRANSFORMER, f"--data={corpus}").stdout
    )
    assert looplab("sample", "--model=runs/shakespeare_cpu", "--prompt=the").stdout.startswith("the")
    assert "pip install matplotlib" in looplab("plot", "runs/shakespeare_cpu").stderr
