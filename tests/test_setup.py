"""setup.sh, which make runs first. Its project here needs one small package, from a local folder."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def project():
    for name in "Makefile", "setup.sh":
        shutil.copy(ROOT / name, name)
    Path("pyproject.toml").write_text('[project]\ndependencies = ["torch"]\n[project.optional-dependencies]\n')
    Path("constraints.txt").write_text("torch==2.13.0\n")
    for index, version in ("pypi", "2.13.0"), ("cpu", "2.13.0+cpu"), ("cu126", "2.13.0+cu126"):
        Path(index, "torch").mkdir(parents=True)
        wheel = f"torch-{version}-py3-none-any.whl"
        Path(index, "torch/index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
        with zipfile.ZipFile(Path(index, "torch", wheel), "w") as files:
            files.writestr("torch.py", f"print({version!r})")
            files.writestr(
                f"torch-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            )
            files.writestr(f"torch-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            files.writestr(f"torch-{version}.dist-info/RECORD", "")


def make(*variables, python=sys.executable, cpu_index="cpu"):
    env = {"PATH": os.environ["PATH"], "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    env |= {"PIP_INDEX_URL": Path("pypi").resolve().as_uri(), "TORCH_CPU_INDEX": Path(cpu_index).resolve().as_uri()}
    return subprocess.run(["make", "core", f"PYTHON={python}", *variables], env=env, capture_output=True, text=True)


def installed_torch():
    return subprocess.check_output([".venv/bin/python", "-c", "import torch"], text=True).strip()


def test_with_an_old_python_it_says_what_to_install_and_makes_nothing():
    done = make(python="false")
    assert done.returncode and "needs Python 3.11 or later" in done.stderr and not Path(".venv").exists()


def test_a_venv_without_pip_is_mended_and_one_that_is_not_ours_is_never_deleted():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    assert make(cpu_index="absent").returncode == 0 and installed_torch() == "2.13.0"
    assert "installing" not in make().stdout
    Path(".venv/bin/python").unlink()
    assert "we did not make it" in make().stderr and list(Path(".venv").glob("lib/*/site-packages/torch.py"))


@pytest.mark.skipif(sys.platform != "linux" or Path("/dev/nvidiactl").exists(), reason="it would take PyPI's torch")
def test_a_broken_venv_of_ours_is_made_again_with_the_cpu_build():
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/.core.txt").touch()  # as an installation that failed at once leaves it
    assert make().returncode == 0 and Path(".venv/.made-by-looplab").exists()
    Path(".venv/bin/python").unlink()
    assert make().returncode == 0 and installed_torch() == ("2.13.0" if shutil.which("nvidia-smi") else "2.13.0+cpu")


def test_a_named_index_replaces_the_installed_torch_and_is_remembered():
    assert make().returncode == 0
    before = installed_torch()
    assert make(f"TORCH_INDEX={Path('absent').resolve().as_uri()}").returncode and installed_torch() == before
    named = f"TORCH_INDEX={Path('cu126').resolve().as_uri()}"
    assert make(named).returncode == 0 and installed_torch() == "2.13.0+cu126"
    assert "installing" not in make(named).stdout
    Path("constraints.txt").touch()
    assert make().returncode == 0 and installed_torch() == "2.13.0+cu126"
