"""MicroPLLM's options."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from stepbench import option
from suites._parts.devices import AUTO_PRECISION
from suites._parts.tokens import LARGEST_VOCABULARY, LAST_MICRO_BATCH, TokenType, sequences_a_step


def _switch(default: Any, what: str) -> Any:
    return option(default, f"{what}; for reference only", workload=False)


@dataclass(frozen=True)
class SwitchOptions:
    compile: Literal["off", "default", "cuda_graphs", "max-autotune"] = _switch("off", "torch.compile")
    attention: Literal["auto", "math", "efficient", "flash2", "cudnn", "flash3", "flash4"] = _switch(
        "auto", "the attention kernel"
    )
    norm: Literal["torch", "liger"] = _switch("torch", "whose RMSNorm")
    cross_entropy: Literal["torch", "liger", "liger_fused"] = _switch(
        "torch", "liger_fused includes the head"
    )
    allow_tf32: bool = _switch(False, "TF32 for fp32 matrix products")
    fused_adamw: bool = _switch(False, "fused AdamW")
    checkpointing: bool | None = option(None, "recompute each block; by default in reference", workload=False)

    @property
    def uses_liger(self) -> bool:
        return self.norm == "liger" or self.cross_entropy != "torch"


@dataclass(frozen=True)
class Options(SwitchOptions):
    tokens: Path | None = option(None, "a token file or a folder of shards; generated tokens if none")
    token_type: TokenType | None = option(None, "of files with no header; uint16 if none", workload=False)
    vocab_size: int = option(32_000, "ids must be below this", minimum=2, maximum=LARGEST_VOCABULARY)
    width: int = option(768, "of the residual stream", small=128, smoke=16, minimum=2)
    n_layers: int = option(16, "blocks", small=2, minimum=1)
    n_heads: int = option(8, "attention heads", small=4, smoke=2, minimum=1)
    mlp_width: int = option(512, "of the MLP's hidden layers", small=128, smoke=16, minimum=1)
    context: int = option(2048, "tokens a sequence", small=128, smoke=16, minimum=1)
    micro_batch: int = option(8, "sequences a micro-batch", small=2, smoke=1, minimum=1)
    accum: int = option(2, "micro-batches a step", minimum=1)
    precision: Literal["auto", "bf16", "fp16", "fp32", "fp8"] = option(
        "auto", f"{AUTO_PRECISION}; fp8 is bf16, but for tuned's head"
    )
    kernels: Literal["auto", "hopper", "portable", "compiled", "plain"] = option(
        "auto", "what tuned runs on; auto takes the fastest that works here", workload=False
    )
    last_micro_batch: int | None = option(None, LAST_MICRO_BATCH, minimum=1, workload=False)

    @property
    def tokens_per_step(self) -> int:
        return sequences_a_step(self) * self.context
