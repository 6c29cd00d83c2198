"""How to turn a switch on for good, in the words of the framework that the script uses."""

from stepbench.core.speed_ups import Survey

# These go where the framework gets its settings.
_SETTINGS = {
    "trainer": {
        "tf32": "tf32=True",
        "bf16": "bf16=True",
        "fp16": "fp16=True",
        "compile": "torch_compile=True",
        "compile_cuda_graphs": 'torch_compile=True, torch_compile_mode="reduce-overhead"',
        "liger": "use_liger_kernel=True",
        "checkpointing": "gradient_checkpointing=True",
        "fused_optimiser": 'optim="adamw_torch_fused"',
        "workers": "dataloader_num_workers={workers}",
        "pin_memory": "dataloader_pin_memory=True",
        "persistent_workers": "dataloader_persistent_workers=True",
    },
    "lightning": {
        "bf16": 'precision="bf16-mixed"',
        "fp16": 'precision="16-mixed"',
        "cudnn_benchmark": "benchmark=True",
    },
    "accelerate": {"bf16": 'mixed_precision="bf16"', "fp16": 'mixed_precision="fp16"'},
    "plain": {},
}
_TAKERS = {"trainer": "TrainingArguments", "lightning": "Trainer", "accelerate": "Accelerator"}
_AT_THE_MODEL = {
    "tf32": 'before the model is built, call torch.set_float32_matmul_precision("high")',
    "cudnn_benchmark": "before the model is built, set torch.backends.cudnn.benchmark = True",
    "compile": "call .compile() on this model",
    "compile_cuda_graphs": 'call .compile(mode="reduce-overhead") on this model',
    "channels_last": "call .to(memory_format=torch.channels_last) on this model",
    "sdpa": 'give this model attn_implementation="sdpa"',
    "liger": "build this model with liger_kernel.transformers.AutoLigerKernelForCausalLM",
}
# In torch 2.11, `.compile()` leaves a model such as `nn.Sequential` eager.
_AROUND_THE_MODEL = {
    "compile": "wrap this model in torch.compile()",
    "compile_cuda_graphs": 'wrap this model in torch.compile(..., mode="reduce-overhead")',
}
_AROUND_THE_CALL = {
    "bf16": 'run the model and its loss inside `with torch.autocast("{device}", torch.bfloat16):`',
    "fp16": 'run the model and its loss inside `with torch.autocast("{device}", torch.float16):`, '
    "and step through a torch.amp.GradScaler",
    "attention_cudnn": "run this inside `with torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION):`",
    "attention_efficient": "run this inside "
    "`with torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):`",
}
_AT_THE_LOADER = {
    "workers": "num_workers={workers}",
    "pin_memory": "pin_memory=True",
    "persistent_workers": "persistent_workers=True",
}


def _is_a_setting(name: str, survey: Survey) -> bool:
    """A Trainer's setting does not reach an optimiser that the script builds itself."""
    if name == "fused_optimiser" and not survey.framework_builds_optimiser:
        return False
    return name in _SETTINGS[survey.framework]


def _site_and_text(name: str, survey: Survey) -> tuple[str, str]:
    if _is_a_setting(name, survey):
        return survey.framework_site, f"give {_TAKERS[survey.framework]} {_SETTINGS[survey.framework][name]}"
    if name in _AROUND_THE_MODEL and survey.has_torchs_forward:
        return survey.model_site, _AROUND_THE_MODEL[name]
    if name in _AT_THE_MODEL:
        return survey.model_site, _AT_THE_MODEL[name]
    if name in _AROUND_THE_CALL:
        return survey.call_site, _AROUND_THE_CALL[name]
    if name in _AT_THE_LOADER:
        return survey.loader.site if survey.loader else "", f"give DataLoader {_AT_THE_LOADER[name]}"
    if name == "fused_optimiser":
        return survey.optimiser_site, f"give {survey.optimiser} fused=True"
    if survey.blocks == "transformers":
        return survey.model_site, "call .gradient_checkpointing_enable() on this model"
    how = "torch.utils.checkpoint.checkpoint(layer, ..., use_reentrant=False)"
    return survey.model_site, f"run each layer of {survey.blocks} through {how}"


def edit(name: str, survey: Survey, device: str, workers: int) -> str:
    site, text = _site_and_text(name, survey)
    text = text.format(device=device, workers=workers)
    return f"{site}: {text}" if site else text
