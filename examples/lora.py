"""LoRA fine-tuning of distilgpt2 with its own AdamW loop. It needs transformers and peft.

    trisafed server --model lora:build --min-clients 2 --rounds 3 &
    trisafed invite debugger
    trisafed invite formatstrings
    python lora.py debugger &
    python lora.py formatstrings
    trisafed export trisafed-state lora.safetensors

Each site holds the topic of Python's manual that it is named after. The frozen weights travel at
most once, and not at all to a site that has the same ones. After that only the adapters move.
"""

import sys
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from trisafed.client import Client

PRETRAINED = "distilbert/distilgpt2"
LENGTH = 32


def build():
    adapters = LoraConfig(r=8, lora_alpha=32, target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(PRETRAINED), adapters)


def passages(topic, count):
    text = " ".join(topics[topic].split())
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = tokenizer(text, truncation=True, max_length=count * LENGTH, return_tensors="pt")
    return tokens.input_ids.view(count, LENGTH)


def train(model, optimizer, tokens):
    model.train()
    for batch in tokens[torch.randperm(len(tokens))].split(4):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()


@torch.no_grad()
def evaluate(model, tokens):
    return len(tokens), {"loss": model.eval()(tokens, labels=tokens).loss.item()}


if __name__ == "__main__":
    site = sys.argv[1]
    own, held_out = passages(site, 12).split(8)

    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    client = Client(f"{site}.invite", model, evaluate=lambda model: evaluate(model, held_out))
    for task in client:
        train(model, optimizer, own)
        task.submit(examples=len(own))
