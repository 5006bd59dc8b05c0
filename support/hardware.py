"""The device, its precision and the other ranks."""

import ctypes
import importlib.util
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from support.errors import UserError

Precision = Literal["auto", "float32", "bfloat16", "float16"]
_PATIENCE = timedelta(hours=6)  # for a rank that prepares data, or moves a checkpoint; torchrun notices one that died
_HUNG = timedelta(minutes=30)  # for any other collective; enough for a rank that is still compiling

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that matches as whole words counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
_PEAKS |= {"L40S": 362, "RTX 4090": 165, "RTX 3090": 71, "V100": 125, "Tesla T4": 65, "GH200": 989}
_ANOTHER_CHIP = r" (Ti|D|Laptop)\b"  # under nearly the same name

_ANOTHER_TORCH = (
    "Install a build of torch that suits the GPU and its driver, or pass --device=cpu. For a driver before 580, or a "
    "V100, that is the one in https://download.pytorch.org/whl/cu126: give that to make as TORCH_INDEX, or to "
    "`pip install --force-reinstall torch` as --index-url"
)


def _unusable_gpu() -> bool:
    """Whether the driver lists a GPU that the user has not hidden, though torch sees none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    return "GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout


def _check_for_kernels(device: torch.device) -> None:
    """A torch that was not built for a GPU still lists it, and fails only at its first kernel."""
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(f"torch {torch.__version__} has no kernels for {device}. {_ANOTHER_TORCH}") from None


def _pick_device(name: str, ranks: int) -> torch.device:
    if name == "auto":
        if not torch.cuda.is_available() and _unusable_gpu():
            raise UserError(f"there is a GPU, but torch {torch.__version__} can't use it. {_ANOTHER_TORCH}")
        name = "cuda" if torch.cuda.is_available() else "cpu"  # never MPS, on which we have not run
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and (kind != "cuda" or not index.isdigit())):
        raise UserError(f"device takes auto, cpu, mps, cuda or cuda:N, but got {name!r}")
    if not getattr(torch, kind).is_available():
        raise UserError(f"device={name}, but torch {torch.__version__} finds no such device here")
    if ranks > 1 and (index or kind == "mps"):
        raise UserError(f"device={name} is one device, but there are {ranks} ranks; use cuda or cpu")
    if kind != "cuda":
        return torch.device(kind)
    device = torch.device("cuda", int(index or os.environ.get("LOCAL_RANK", "0")))
    if device.index >= torch.cuda.device_count():
        raise UserError(f"device: {device} is needed, but there are {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(device)
    _check_for_kernels(device)
    torch.set_float32_matmul_precision("high")  # TF32
    # cuDNN's attention plans anew for every shape, and in torch 2.11 gave wrong gradients for packed windows.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _auto_dtype(device: torch.device, training: bool) -> torch.dtype:
    """The fastest that the device has natively. Scores and samples on a CPU are references, and stay in float32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native and training else torch.float32


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, so every step on a CPU would fault its activations in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # mallopt's names for them
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def _host_memory() -> float:
    """In bytes: the machine's, or its container's limit. Where the system does not say, there is no limit."""
    if os.name != "posix":
        return math.inf
    cgroup = Path("/sys/fs/cgroup/memory.max")
    limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), math.inf if limit == "max" else int(limit))


def check_host_memory(needed: int, what: str) -> None:
    """The system would grant more than it has, and then kill the process with no word."""
    if needed > (total := _host_memory()):
        raise UserError(f"out of memory: {what} take {needed / 1e9:,.0f} GB, and this machine has {total / 1e9:,.0f}")


@dataclass
class World:
    device: torch.device
    dtype: torch.dtype  # of the matmuls; trained weights are always float32
    rank: int = 0
    size: int = 1
    restarted: bool = False  # by torchrun, after a failure
    _patient: Any = field(default=None, init=False, repr=False)  # the group for waits that may be long

    @staticmethod
    def detect(device: str = "auto", dtype: str = "auto", training: bool = False) -> "World":
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        chosen = _pick_device(device, size)
        if chosen.type == "cuda" and dtype == "bfloat16" and _auto_dtype(chosen, training) != torch.bfloat16:
            raise UserError("dtype=bfloat16, but this GPU only emulates it; use float16 or auto")
        return World(chosen, _auto_dtype(chosen, training) if dtype == "auto" else getattr(torch, dtype), rank, size)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Join the ranks that torchrun started. Beside NCCL runs gloo, so that hosts can talk while GPUs work."""
        if "RANK" not in os.environ:
            yield
            return
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.11 has no other name for it
        store, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        fresh = dist.PrefixStore(self._name_attempt(store), store)
        dist.init_process_group(backend, store=fresh, rank=self.rank, world_size=self.size, timeout=_HUNG)
        self._patient = dist.new_group(backend="gloo", timeout=_PATIENCE)
        counted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"  # only on the node that failed
        self.restarted = self.any(store.add(f"starts/{self.rank}", 1) > 1 or counted)
        yield
        self.wait()
        dist.destroy_process_group()

    def _name_attempt(self, store: Any) -> str:
        """A new name that all ranks agree on. torchrun's store outlives a restart, with the dead ranks' addresses."""
        mine = uuid.uuid4().hex
        if self.rank:
            store.set(f"asks/{self.rank}", mine)
            name = store.get(f"answer/{mine}").decode()
            store.set(f"{name}/{self.rank}", "")
            store.wait([f"{name}/{rank}" for rank in range(1, self.size)])  # however long the others' data takes
            return name
        for rank in range(1, self.size):
            while not store.check([f"{mine}/{rank}"]):  # until then, the question may be a dead rank's
                store.set(f"answer/{store.get(f'asks/{rank}').decode()}", mine)
                time.sleep(0.01)
        return mine

    def autocast(self, cache: bool = True) -> torch.autocast:
        on = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.device.type, self.dtype if on else None, enabled=on, cache_enabled=cache)

    def sum(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each tensor summed over the ranks, in one collective."""
        if self.size == 1:
            return values
        flat = torch.cat([value.flatten() for value in values.values()])
        dist.all_reduce(flat)
        parts = flat.split([value.numel() for value in values.values()])
        return {key: part.view_as(value) for (key, value), part in zip(values.items(), parts, strict=True)}

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on some rank. Does not wait for a GPU."""
        votes = torch.tensor(int(flag))
        if self.size > 1:
            dist.all_reduce(votes)
        return bool(votes)

    def share(self, value: Any) -> Any:
        """The first rank's value, on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._patient, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._patient)
        return values

    def wait(self) -> None:
        """Until every rank has come here, which may take hours."""
        if self.size > 1:
            dist.all_reduce(torch.zeros(()), group=self._patient)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def compiling_pays(self, flops: float) -> bool:
        """Whether a compiler is there, and the run long enough to win back the time that it takes."""
        headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        if not (sys.platform == "linux" and headers and shutil.which("g++")):
            return False
        if self.device.type == "cuda":
            triton = importlib.util.find_spec("triton") is not None and torch.cuda.get_device_capability()[0] >= 7
            return triton and flops / self.size > 1e16
        return flops > 1e14

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name() if self.device.type == "cuda" else self.device.type

    @property
    def peak_flops(self) -> float | None:
        """Of all ranks together, where it is known."""
        peaks = (peak for name, peak in _PEAKS.items() if re.search(rf"\b{name}\b(?!{_ANOTHER_CHIP})", self.name))
        peak = next(peaks, None)
        return peak * 1e12 * self.size if peak and self.dtype != torch.float32 else None

    def memory(self) -> float:
        """The bytes of the smallest rank's device: all of them and not the free ones, so that a resumed run agrees."""
        if self.device.type == "cuda":
            mine = float(torch.cuda.get_device_properties(self.device).total_memory)
        elif self.device.type == "mps":
            mine = torch.mps.recommended_max_memory()
        else:
            mine = _host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        least = torch.tensor(mine, dtype=torch.float64)
        if dist.is_initialized():
            dist.all_reduce(least, dist.ReduceOp.MIN)
        return float(least)

    def peak_memory(self) -> float:
        """Of this rank, in GB."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated() / 1e9
        if self.device.type == "mps":
            return torch.mps.driver_allocated_memory() / 1e9
        if sys.platform == "win32":
            return 0.0
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
