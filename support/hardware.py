"""The device, its precision and the other ranks."""

import ctypes
import os
import platform
import shutil
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from signal import SIGINT
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from support.errors import require, say

Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass
class World:
    device: torch.device
    dtype: torch.dtype  # of the matmuls; trained weights are always float32
    rank: int = 0
    size: int = 1
    name: str = "cpu"  # of the device
    signal: int = 0  # that this rank has been sent, such as SIGTERM
    restarted: bool = False  # by torchrun, after a failure
    hosts: Any = None  # the process group in which the hosts talk, and may wait for hours

    @staticmethod
    def detect(device: str = "auto", dtype: str = "auto", training: bool = False) -> "World":
        """`auto` is the fastest native dtype. Scores and samples on a CPU are references, and stay in float32."""
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if device == "auto" and (torch.cuda.is_available() or shutil.which("nvidia-smi")):
            from support import gpu

            device = gpu.cuda_or_cpu()
        device = "cpu" if device == "auto" else device  # never MPS, on which we have not run
        kind, _, index = device.partition(":")
        is_known = device in ("cpu", "cuda", "mps") or (kind == "cuda" and index.isdigit())
        require(is_known, f"device takes auto, cpu, mps, cuda or cuda:N, but got {device!r}")
        require(getattr(torch, kind).is_available(), f"device={device}, but torch finds no such device here")
        require(size == 1 or device in ("cpu", "cuda"), f"device={device} is one device, but there are {size} ranks")

        has_bfloat16 = kind == "cpu" and torch.cpu._is_avx512_bf16_supported()
        chosen, name, fastest = torch.device(kind), kind, "bfloat16" if has_bfloat16 and training else "float32"
        if kind == "cuda":
            from support import gpu

            chosen, name, fastest = gpu.set_up(int(index or os.environ.get("LOCAL_RANK", "0")), dtype)
        return World(chosen, getattr(torch, fastest if dtype == "auto" else dtype), rank, size, name)

    def autocast(self, cache: bool = True) -> torch.autocast:
        on = self.dtype in (torch.bfloat16, torch.float16)
        return torch.autocast(self.device.type, self.dtype if on else None, enabled=on, cache_enabled=cache)

    # The ranks. Each of them must make each call

    def connected(self) -> AbstractContextManager[None]:
        """For a `with`, in which this process has joined the ranks that torchrun started, if it did."""
        if "RANK" not in os.environ:
            return nullcontext()
        from support.torchrun import connected

        return connected(self)

    def sum(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each tensor summed over the ranks, in one collective."""
        if self.size == 1:
            return values
        flat = torch.cat([value.flatten() for value in values.values()])
        dist.all_reduce(flat)
        parts = flat.split([value.numel() for value in values.values()])
        return {key: part.view_as(value) for (key, value), part in zip(values.items(), parts, strict=True)}

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank. So this also waits for all of them, though not for their GPUs."""
        values = [value] * self.size
        if self.hosts:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def take_signal(self, number: int) -> None:
        if self.signal == number == SIGINT and self.size == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = number

    def is_signalled(self) -> bool:
        """Whether any rank is."""
        return any(self.gather(self.signal))

    def exit_if_signalled(self) -> None:
        """For where a run has nothing left to save."""
        if number := max(self.gather(self.signal)):
            say("stopped and saved; the same command, without overwrite, resumes")
            sys.exit(128 + number)

    # Speed and memory

    def compiling_pays(self, flops: float) -> bool:
        """Whether the run is long enough to win back the compiler's time, and a compiler is there."""
        if flops < (1e16 * self.size if self.device.type == "cuda" else 1e14):
            return False
        from support.compiling import is_possible

        return is_possible()

    def utilization(self, flops_per_second: float) -> dict[str, float]:
        """For the log: this rank's `peak_memory_gb`, and `mfu` where the GPU's peak is known."""
        if self.device.type == "cuda":
            from support import gpu

            return gpu.utilization(self.name, self.dtype, flops_per_second / self.size)
        if self.device.type == "mps":
            return {"peak_memory_gb": torch.mps.driver_allocated_memory() / 1e9}
        if sys.platform == "win32":
            return {}
        import resource

        unit = 1 if sys.platform == "darwin" else 1024  # bytes
        return {"peak_memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}

    def keep_freed_memory(self) -> None:
        """glibc hands large blocks back to the system, so each step on a CPU would fault its activations in again."""
        if self.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            trim_threshold, mmap_max = -1, -4  # mallopt's names for them
            ctypes.CDLL(None).mallopt(mmap_max, 0)
            ctypes.CDLL(None).mallopt(trim_threshold, -1)
