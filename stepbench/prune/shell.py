"""Prints the architecture variables that the Nix shell exports: `python -m ... CUDA_VERSION [LIST]`."""

import shlex
import sys

from stepbench.errors import BadInput, Exit
from stepbench.prune import architectures


def exports(cuda: str, given: str | None = None) -> str:
    major, minor = map(int, cuda.split(".")[:2])
    wanted = architectures.requested(given, architectures.VARIABLE) or architectures.default((major, minor))
    variables = {
        architectures.VARIABLE: architectures.join(wanted),
        "TORCH_CUDA_ARCH_LIST": architectures.for_torch(wanted),
        "CUDAARCHS": architectures.for_cmake(wanted),
    }
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())


if __name__ == "__main__":
    try:
        print(exports(*sys.argv[1:]))
    except BadInput as error:
        print(f"stepbench: {error}", file=sys.stderr)
        sys.exit(Exit.ERROR)
