"""Notes what a step is made of, and the lines of the project at which each part is built."""

import ast
import functools
import inspect
import re
import sys
import tokenize
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset

from stepbench.core.speed_ups import Survey, SurveyedLoader
from stepbench.worker import compiling
from stepbench.worker.compiling import untraced
from stepbench.worker.imports import Checkout
from stepbench.worker.releases import uses_tf32
from stepbench.worker.sampling import own_name
from stepbench.worker.speed_ups import building, models

# For each framework, the modules that its loop runs in, and the class that takes its settings.
_FRAMEWORKS = {
    "trainer": (r"transformers\.trainer", r"\w*TrainingArguments|(SFT|DPO|GRPO)Config|HfArgumentParser"),
    "lightning": (r"(lightning\.pytorch|pytorch_lightning)\..*", r"Trainer|LightningCLI"),
}


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _line_that_calls(file: str, names: str) -> int | None:
    with tokenize.open(file) as source:
        tree = ast.parse(source.read())
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and re.fullmatch(names, ast.unparse(node.func).rpartition(".")[2]):
            return node.lineno
    return None


def _after(owner: Any, name: str, note: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        returned = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            note(*args, **kwargs)
        return returned

    setattr(owner, name, noted)


class Surveyor:
    """Its worker is never timed, so its hooks stay in."""

    def __init__(self, checkout: Checkout) -> None:
        self._own_name = functools.cache(functools.partial(own_name, checkout))
        self._survey = Survey()
        self._sites: dict[int, str] = {}
        """By an object's id, where it was built."""
        self._loaders: list[DataLoader[Any]] = []
        self._largest = 0

    def install(self) -> None:
        for cls in (nn.Module, torch.optim.Optimizer, DataLoader):
            _after(cls, "__init__", self._note_built)
        _after(DataLoader, "__iter__", self._note_iterated)
        _after(torch, "compile", self._note_compiled)
        register_optimizer_step_pre_hook(untraced(self._note_optimiser))

    def _own_frames(self) -> Iterator[tuple[FrameType, str]]:
        for frame in _frames():
            name = self._own_name(frame.f_code.co_filename)
            if name:
                yield frame, f"{name}:{frame.f_lineno}"

    def _note_built(self, built: object, *_: object, **__: object) -> None:
        outside = (
            site
            for frame, site in self._own_frames()
            if frame.f_code.co_name != "__init__" or frame.f_locals.get("self") is not built
        )
        site = next(outside, "")
        if isinstance(built, torch.optim.Optimizer):
            callers = (frame.f_code.co_name for frame in _frames())
            self._survey.framework_builds_optimiser = "create_optimizer" in callers
        if isinstance(built, DataLoader):  # frameworks build the script's loader anew, around its dataset
            self._sites.setdefault(id(built.dataset), site)
        else:
            self._sites[id(built)] = site

    def _note_iterated(self, loader: DataLoader[Any]) -> None:
        if torch.is_grad_enabled():
            self._loaders.append(loader)

    def _note_compiled(self, *_: object, mode: object = None, **__: object) -> None:
        self._survey.has_cuda_graphs |= mode in ("reduce-overhead", "max-autotune")

    def _note_optimiser(self, optimiser: torch.optim.Optimizer, *_: object) -> None:
        survey = self._survey
        if survey.can_fuse and not survey.is_fused:
            return  # of several, one that could still be fused says most
        survey.optimiser = type(optimiser).__name__
        survey.optimiser_site = self._sites.get(id(optimiser), "")
        survey.can_fuse = isinstance(optimiser, building.FUSABLE)
        survey.is_fused = bool(optimiser.param_groups[0].get("fused"))

    def _site_that_calls(self, names: str) -> str:
        """In any file of the project that leads to the model's call, or else where the loop is started."""
        frames = list(self._own_frames())
        for frame, site in reversed(frames):
            line = _line_that_calls(frame.f_code.co_filename, names)
            if line:
                return f"{site.rpartition(':')[0]}:{line}"
        return frames[-1][1] if frames else ""

    def _note_framework(self) -> None:
        survey: Any = self._survey
        running = [frame.f_globals.get("__name__", "") for frame in _frames()]
        for name, (modules, settings) in _FRAMEWORKS.items():
            if any(re.fullmatch(modules, module) for module in running):
                survey.framework = name
                survey.framework_site = self._site_that_calls(settings)
                return
        state = sys.modules.get("accelerate.state")
        if state and state.AcceleratorState._shared_state:
            survey.framework = "accelerate"
            survey.framework_site = self._site_that_calls("Accelerator")

    def note_model(self, model: nn.Module) -> None:
        """Of several, the largest counts."""
        size = sum(map(torch.numel, model.parameters()))
        if size <= self._largest:
            return
        self._largest = size
        survey = self._survey
        survey.has_model = True
        survey.model_site = self._sites.get(id(getattr(model, "_orig_mod", model)), "")
        survey.call_site = next((site for _, site in self._own_frames()), "")
        self._note_framework()
        self._note_layers(model)
        self._note_precision(model)
        self._watch_a_call(model)

    def _note_layers(self, model: nn.Module) -> None:
        survey = self._survey
        kernels = [part.weight for part in model.modules() if isinstance(part, nn.Conv2d)]
        survey.has_torchs_forward = models.has_torchs_forward(model)
        survey.has_convolutions = bool(kernels)
        survey.is_channels_last = not all(kernel.is_contiguous() for kernel in kernels)
        survey.liger_lacks = models.liger_lacks(model)
        survey.has_liger = any("liger" in str(inspect.getmodule(part.forward)) for part in model.modules())
        inner = models.transformers_model(model)
        stack = models.stack_of_blocks(model)
        if inner is not None:
            survey.has_eager_attention = inner.config._attn_implementation == "eager" and inner._supports_sdpa
            survey.is_checkpointed = inner.is_gradient_checkpointing
        if inner is not None and inner.supports_gradient_checkpointing:
            survey.blocks = "transformers"
        elif stack:
            survey.blocks = f"`{stack[0]}`" if stack[0] else "the model"

    def _note_precision(self, model: nn.Module) -> None:
        weight = next(model.parameters())
        dtype = weight.dtype
        if torch.is_autocast_enabled(weight.device.type):
            dtype = torch.get_autocast_dtype(weight.device.type)
        self._survey.precision = str(dtype).removeprefix("torch.")

    def _watch_a_call(self, model: nn.Module) -> None:
        """Autocast may begin inside it, as under Accelerate. A profiler sees that in compiled code too."""
        call = models.own_call(model)
        compiled_call = model._compiled_call_impl

        def watched(*args: Any, **kwargs: Any) -> Any:
            model._compiled_call_impl = compiled_call
            with torch.autograd.profiler.profile(record_shapes=True) as profile:
                returned = call(*args, **kwargs)
            self._note_operators(profile.kineto_results.events())
            return returned

        models.replace_call(model, watched)

    def _note_operators(self, events: list[Any]) -> None:
        survey = self._survey
        survey.calls_sdpa = any("scaled_dot_product" in event.name() for event in events)
        products = [event for event in events if re.search(r"mm$|convolution$", event.name())]
        types = {name for event in products for name in event.dtypes()}
        if "c10::BFloat16" in types:
            survey.precision = "bfloat16"
        elif "c10::Half" in types:
            survey.precision = "float16"

    def _loader(self) -> SurveyedLoader | None:
        if not self._loaders:
            return None
        loader = self._loaders[0]
        return SurveyedLoader(
            site=self._sites.get(id(loader.dataset), ""),
            workers=loader.num_workers,
            is_pinned=loader.pin_memory,
            is_persistent=loader.persistent_workers,
            is_stream=isinstance(loader.dataset, IterableDataset),
        )

    def survey(self, device: torch.device) -> Survey:
        """Once the step has run."""
        survey = self._survey
        survey.loader = self._loader()
        survey.is_compiled = compiling.has_compiled()
        survey.has_tf32 = uses_tf32(torch.backends.cuda.matmul)
        survey.has_cudnn_benchmark = torch.backends.cudnn.benchmark
        survey.is_before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return survey
