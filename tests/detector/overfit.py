"""Trains D-FINE-S from scratch on a few photographs, on a GPU, and prints its progress as JSON.

python -m tests.detector.overfit reference|tuned COCO_FOLDER [SEED]
"""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import pil_to_tensor

from models.detector.boxes import iou_and_giou
from models.detector.captured import CapturedTrainer
from models.detector.config import CriterionConfig, DetectorConfig
from models.detector.data.batch import Batch, Target
from models.detector.data.table import load_table
from models.detector.model import Detector
from models.detector.training import EVERY_SPEEDUP, Speedups, Trainer, TrainingConfig

SIDE, BATCH, STEPS, WINDOW = 320, 9, 240, 30


def read_batches(folder, device):
    table, _ = load_table(
        folder / "instances.json", folder / "images", max_megapixels=100, sample=None, seed=0
    )
    images, targets = [], []
    for row in (table[index] for index in range(len(table))):
        images.append(pil_to_tensor(Image.open(row.path).convert("RGB").resize((SIDE, SIDE))))
        boxes = box_convert(row.boxes, "xyxy", "cxcywh") / torch.tensor([row.width, row.height] * 2)
        targets.append(Target(row.labels, boxes))
    starts = range(0, len(table), BATCH)
    return [Batch(torch.stack(images[i : i + BATCH]).to(device), targets[i : i + BATCH]) for i in starts]


@torch.no_grad()
def recall(model, batches):
    """The share of boxes that one of the image's 100 best detections finds: right class, IoU over a half."""
    found = []
    for batch in batches:
        for logits, boxes, target in zip(
            *model.eval()(batch.images / 255).final(), batch.targets, strict=True
        ):
            queries, labels = torch.unravel_index(logits.cpu().flatten().topk(100).indices, logits.shape)
            iou, _ = iou_and_giou(target.boxes[:, None], boxes.cpu()[queries])
            found += ((iou > 0.5) & (target.labels[:, None] == labels)).any(1).tolist()
    return sum(found) / len(found)


def main(variant, folder, seed="0"):
    device = torch.device("cuda")
    batches = read_batches(Path(folder), device)
    torch.manual_seed(int(seed))
    kind, speedups = (CapturedTrainer, EVERY_SPEEDUP) if variant == "tuned" else (Trainer, Speedups())
    config = TrainingConfig(learning_rate=1e-3, warmup_steps=30, seed=int(seed))
    trainer = kind(Detector(DetectorConfig()).to(device), CriterionConfig(), config, speedups)
    curve = []
    for start in range(0, STEPS, WINDOW):
        losses = [trainer.step(batches[step % len(batches)]) for step in range(start, start + WINDOW)]
        curve.append(round(torch.stack(losses).mean().item(), 2))
        print(variant, start + WINDOW, curve[-1], file=sys.stderr, flush=True)
    print(json.dumps({"losses": curve, "recall": recall(trainer.model, batches)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
