"""The architectures by name. A model's file is imported only when it is asked for, by loading/classes.py."""


def _from_file(module: str, name: str) -> tuple[str, str]:
    """The class of that name in that file."""
    return module, name


ARCHS = {
    "transformer": _from_file("model", "Transformer"),
    "ultron": _from_file("ultron", "Ultron"),
    "looped_qwen": _from_file("looped_qwen", "LoopedQwen"),
    "repeated": _from_file("repeated", "Repeated"),
}
PRETRAINED_ONLY = {
    "gpt2": _from_file("extras.hf.gpt2", "GPT2"),
    "deepseek": _from_file("extras.hf.deepseek", "DeepSeek"),
    "repeated_gpt2": _from_file("extras.hf.gpt2", "RepeatedGPT2"),
    "repeated_deepseek": _from_file("extras.hf.deepseek", "RepeatedDeepSeek"),
}
REPEATED = {"transformer": "repeated", "gpt2": "repeated_gpt2", "deepseek": "repeated_deepseek"}  # with looped layers


def is_a_file(arch: object) -> bool:
    return isinstance(arch, str) and arch.endswith(".py")


def unlooped(arch: str) -> str:
    """The arch whose layers this one repeats, and whose tensors it has; else itself."""
    return next((plain for plain, looped in REPEATED.items() if looped == arch), arch)
