"""Which JPEG decoder to use: files in memory to RGB pixels, on one thread. See docs/input.md."""

from dataclasses import dataclass
from functools import partial

import stepbench
from suites._input import ImageOptions, needs_cuda


@dataclass(frozen=True)
class Options(ImageOptions):
    sample: int | None = stepbench.option(200, "how many images to use; none for all", minimum=1)
    generated: int = stepbench.option(2, "how many images to generate", small=1, smoke=2, minimum=1)


def _unavailable(ctx: stepbench.Context[Options]) -> str | None:
    if ctx.variant == "opencv":
        return stepbench.missing("cv2", "opencv-python-headless")
    if ctx.variant == "turbojpeg":
        return stepbench.missing("simplejpeg")
    return needs_cuda(ctx) if ctx.variant == "nvjpeg" else None


_benchmark = partial(
    stepbench.benchmark, unit="img", options=Options, unavailable=_unavailable, warmup=0, switch_above=1.5
)
_DECODERS = ["pillow", "opencv", "torchvision", "turbojpeg", "nvjpeg"]


@_benchmark(variants=_DECODERS)
def alone(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """Decoding at full size, and nothing else."""
    from suites import _decode

    return _decode.step(ctx, _decode.Work)


@_benchmark(variants=_DECODERS)
def transformed(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """Decoding, then the training transforms."""
    from suites import _decode, _decode_transformed

    return _decode.step(ctx, _decode_transformed.Transformed)


@_benchmark(variants=["pillow", "opencv", "turbojpeg"])
def reduced(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """Decoding at a half, a quarter or an eighth of the size, as far as leaves `image_size` pixels."""
    from suites import _decode

    return _decode.step(ctx, _decode.Reduced)
