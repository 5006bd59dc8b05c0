"""The installed package's entry point: `looplab train ...` is `python train.py ...`."""

import runpy
import sys
from pathlib import Path

_SCRIPTS = ["train", "sft_lora", "prepare_data", "sample", "eval", "export", "plot", "sweep"]


def main() -> None:
    name = sys.argv[1].removesuffix(".py") if len(sys.argv) > 1 else ""
    if name not in _SCRIPTS:
        asked = name in ("-h", "--help")
        usage = f"usage: looplab {{{','.join(_SCRIPTS)}}} [config files...] [--key=value]..."
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    script = Path(__file__).with_name(f"{name}.py")
    sys.path.insert(0, str(script.parent))
    sys.argv = [str(script), *sys.argv[2:]]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
