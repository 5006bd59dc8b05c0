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

FILES: dict[str, dict[str, bytes]] = {}  # by the module of a user's model or task: its files, as they were imported
NAMED: set[str] = set()  # the files that --arch and --data name, if they do
OUR_MODELS = ("model", "ultron", "looped_qwen", "repeated", "latent_attention", "extras")


def module_of(model: object) -> str:
    """That defines it, also once FSDP has given it a class of its own."""
    return next(cls.__module__ for cls in type(model).__mro__ if not hasattr(cls, "unshard"))


def is_ours(model: object) -> bool:
    return module_of(model).partition(".")[0] in OUR_MODELS


def is_a_file(arch: object) -> bool:
    return isinstance(arch, str) and arch.endswith(".py")


def unlooped(arch: str) -> str:
    """The arch whose layers this one repeats, and whose tensors it has; else itself."""
    return next((plain for plain, looped in REPEATED.items() if looped == arch), arch)
