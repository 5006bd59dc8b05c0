"""Setting up a CUDA device, and its peak speed."""

import os
import re
import subprocess

import torch

from support.errors import UserError, require

# Dense 16-bit TFLOP/s from the makers' data sheets. The first name that matches as whole words counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
_PEAKS |= {"L40S": 362, "RTX 4090": 165, "RTX 3090": 71, "V100": 125, "Tesla T4": 65, "GH200": 989}
_ANOTHER_CHIP = r" (Ti|D|Laptop)\b"  # under nearly the same name

_ANOTHER_TORCH = (
    "Install a build of torch that suits the GPU and its driver, or pass --device=cpu. For a driver before 580, or a "
    "V100, that is the one in https://download.pytorch.org/whl/cu126: give that to make as TORCH_INDEX, or to "
    "`pip install --force-reinstall torch` as --index-url"
)


def cuda_or_cpu() -> str:
    """For device=auto, on a machine that has the driver. A GPU that the user has not hidden is never passed over."""
    if torch.cuda.is_available():
        return "cuda"
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
        require("GPU 0" not in listed, f"there is a GPU, but torch {torch.__version__} can't use it. {_ANOTHER_TORCH}")
    return "cpu"


def set_up(index: int, dtype: str) -> tuple[torch.device, str, str]:
    """The device, its name and its fastest dtype."""
    device, count = torch.device("cuda", index), torch.cuda.device_count()
    require(index < count, f"device: {device} is needed, but there are {count} GPUs")
    torch.cuda.set_device(device)
    try:
        torch.ones(1, device=device)  # a torch that was not built for a GPU still lists it, and fails only here
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise UserError(f"torch {torch.__version__} has no kernels for {device}. {_ANOTHER_TORCH}") from None
    torch.set_float32_matmul_precision("high")  # TF32
    # cuDNN's attention plans anew for every shape, and in torch 2.11 gave wrong gradients for packed windows.
    torch.backends.cuda.enable_cudnn_sdp(False)
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    require(has_bfloat16 or dtype != "bfloat16", "dtype=bfloat16, but this GPU only emulates it; use float16 or auto")
    return device, torch.cuda.get_device_name(), "bfloat16" if has_bfloat16 else "float16"


def utilization(name: str, dtype: torch.dtype, flops_per_second: float) -> dict[str, float]:
    """Of one GPU."""
    figures = {"peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9}
    peak = peak_flops(name)
    return figures | ({"mfu": flops_per_second / peak} if peak and dtype != torch.float32 else {})


def peak_flops(name: str) -> float | None:
    peaks = (peak for chip, peak in _PEAKS.items() if re.search(rf"\b{chip}\b(?!{_ANOTHER_CHIP})", name))
    return next((1e12 * peak for peak in peaks), None)
