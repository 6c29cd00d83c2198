"""The peer: transformers' D-FINE of the same shape, trained as its users would. It has no EMA."""

from collections.abc import Callable

import torch
from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config

from models.detector.config import DetectorConfig
from models.detector.data.batch import Batch
from models.detector.training import DTYPES, TrainingConfig, as_fractions
from suites._parts.detector.options import TrainOptions


def peer_config(config: DetectorConfig) -> DFineConfig:
    middles, channels, blocks = map(list, zip(*config.stages, strict=True))
    backbone = HGNetV2Config(
        stem_channels=[3, config.stem, config.stem],
        stage_in_channels=[config.stem, *channels[:-1]],
        stage_mid_channels=middles,
        stage_out_channels=channels,
        hidden_sizes=channels,
        stage_num_blocks=blocks,
        stage_numb_of_layers=[config.block_layers] * len(blocks),
        use_learnable_affine_block=True,
    )
    backbone.out_indices = [2, 3, 4]
    peer = DFineConfig(
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
        encoder_in_channels=channels[1:],
        encoder_hidden_dim=config.width,
        encoder_ffn_dim=config.feedforward,
        encoder_attention_heads=config.heads,
        depth_mult=0.34,
        hidden_expansion=0.5,
        d_model=config.width,
        decoder_in_channels=[config.width] * 3,
        decoder_ffn_dim=config.feedforward,
        decoder_attention_heads=config.heads,
        decoder_activation_function=config.activation,
        decoder_layers=config.layers,
        decoder_n_points=list(config.points),
        num_queries=config.queries,
    )
    peer.num_labels = config.classes
    return peer


def _compile(network: torch.nn.Module, device: torch.device) -> None:
    """Part by part, as the denoising queries and the loss have shapes that follow each batch's boxes."""
    mode = "reduce-overhead" if device.type == "cuda" else "default"
    for name in ("backbone", "encoder"):
        network.get_submodule(name).compile(mode=mode)
    network.get_submodule("decoder").compile()


def peer_step(
    config: DetectorConfig,
    training: TrainingConfig,
    device: torch.device,
    options: TrainOptions,
    mark: Callable[[str], None],
) -> Callable[[Batch], torch.Tensor]:
    model: torch.nn.Module = DFineForObjectDetection(peer_config(config))
    model.to(device).train()
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    model.to(memory_format=layout)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(model.parameters(), training.learning_rate, fused=options.fused_adamw)
    if options.compile_peer:
        _compile(model.get_submodule("model"), device)
    scaler = torch.amp.GradScaler(device.type, enabled=training.precision == "fp16")

    def step(batch: Batch) -> torch.Tensor:
        mark("transfer")
        images = as_fractions(batch.images.to(device).contiguous(memory_format=layout))
        labels = [{"class_labels": t.labels.to(device), "boxes": t.boxes.to(device)} for t in batch.targets]
        mark("forward and criterion")
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device.type, DTYPES[training.precision], enabled=training.precision != "fp32"):
            loss = model(pixel_values=images, labels=labels).loss
        mark("backward")
        scaler.scale(loss).backward()
        mark("optimiser")
        scaler.unscale_(optimiser)
        torch.nn.utils.clip_grad_norm_(model.parameters(), training.max_gradient_norm)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        return loss.detach()

    return step
