"""What pruning unused device code takes off a linked CUDA program."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import models
import stepbench
from stepbench.prune import architectures, link, toolkit

SAMPLE = Path(models.__file__).parent / "cuda_sample"


@dataclass(frozen=True)
class Options:
    architectures: str | None = stepbench.option(
        None, "what to keep (default: CUDA_ARCHITECTURES, or by CUDA version)", workload=False
    )
    curand: bool = stepbench.option(False, "also link libcurand_static.a (with libculibos.a)")


def unavailable(ctx: stepbench.Context[Options]) -> str | None:
    return toolkit.missing("nvcc", "nvprune", "cuobjdump")


def nvcc(*arguments: str | Path) -> None:
    if (result := toolkit.run("nvcc", *arguments)).returncode:
        # A toolkit that rejects the machine's C++ compiler builds nothing, through no fault of the sample's.
        with tempfile.NamedTemporaryFile(suffix=".cu") as source:
            empty = toolkit.run("nvcc", "--preprocess", source.name)
        if empty.returncode:
            raise stepbench.Skip(f"nvcc does not work here: {toolkit.complaint(empty)}")
        raise stepbench.StepError(f"nvcc cannot build the sample: {toolkit.complaint(result)}")


@stepbench.benchmark(unit="bytes", variants=["unpruned", "pruned"], options=Options, unavailable=unavailable)
def binary_size(ctx: stepbench.Context[Options]) -> stepbench.Quantity:
    """The size of a program linked against a library built for every architecture."""
    cuda = toolkit.version("nvcc")
    wanted = architectures.requested(ctx.options.architectures, "-u architectures")
    wanted = wanted or architectures.default(cuda)
    with tempfile.TemporaryDirectory() as build:
        program = Path(build, "sample")
        nvcc("--lib", "-arch=all", "--threads=0", SAMPLE / "kernels.cu", "-o", f"{build}/libkernels.a")
        command = [str(toolkit.find("nvcc")), str(SAMPLE / "main.cpp"), f"-L{build}", "-lkernels"]
        command += ["-DWITH_CURAND", "-lcurand_static", "-lculibos"] if ctx.options.curand else []
        # Symbols hold the names of temporary files, whose length would show in the size.
        command += ["-Xlinker", "--strip-all", "--no-device-link", "-o", str(program)]
        nvcc(*(link.pruned_command(command, wanted) if ctx.variant == "pruned" else command)[1:])
        workload = {"cuda": "{}.{}".format(*cuda), "architectures": architectures.join(wanted)}
        return stepbench.Quantity(program.stat().st_size, workload=workload)
