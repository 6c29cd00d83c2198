"""GPT-2 under Hugging Face's Trainer, with its defaults: a script for `stepbench recipe` to speed up."""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=12)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--context", type=int, default=1024)
parser.add_argument("--steps", type=int, default=10_000)
args = parser.parse_args()

torch.manual_seed(0)
config = GPT2Config(n_layer=args.layers, use_cache=False)
model = GPT2LMHeadModel(config)
sequences = torch.randint(config.vocab_size, (16_384, args.context))
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
settings = TrainingArguments("out", per_device_train_batch_size=args.batch, max_steps=args.steps)
Trainer(model, settings, train_dataset=dataset).train()
