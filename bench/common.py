"""What the benchmarks share: running the scripts in fresh processes, and reading what they leave."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))


def run(script: str, *arguments: object, stream: str = "stdout") -> str:
    """What a script printed. If it fails, the benchmark ends with its stderr."""
    done = subprocess.run([sys.executable, ROOT / script, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} {' '.join(map(str, arguments))} failed:\n{done.stderr}")
    return getattr(done, stream)


def measured(*command: object, cwd: Path | None = None) -> tuple[str, float]:
    """A Python process' output, and its peak memory in GB."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=log, stderr=log, cwd=cwd)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
        return log.read(), usage.ru_maxrss * 1024 / 1e9


def worker(name: str, *arguments: object, checkout: Path = ROOT) -> dict[str, float]:
    """A function of that checkout's workers.py, in a process of its own."""
    said, gb = measured(checkout / "bench/workers.py", name, *arguments)
    return json.loads(said.splitlines()[-1]) | {"gb": gb}


def train(out_dir: Path, *arguments: object, script: str = "train.py") -> dict[str, Any]:
    """The run's summary. A run that has finished is not repeated, so a benchmark can be interrupted."""
    run(script, *arguments, f"--out_dir={out_dir}")
    return json.loads((out_dir / "summary.json").read_text())


def score(model: object, *arguments: object) -> list[dict[str, Any]]:
    return [json.loads(line) for line in run("eval.py", f"--model={model}", "--json=True", *arguments).splitlines()]


def spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def table(header: list[str], rows: list[list[Any]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)
