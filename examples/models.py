"""Pretrained models for `harness scan`, as in: harness scan examples/models.py:distilgpt2 --metric kl"""

import torch
import transformers

TEXT = (
    "A number in bfloat16 has the range of a float and only eight bits of precision. Most layers of a network do not "
    "notice, since their errors are small and unrelated to each other. A few layers do, and the only way to tell which "
    "is to measure each one of them against a run in higher precision, and then to see how far the output moves."
)


def distilgpt2(tokens=64):
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :tokens]
    return transformers.AutoModelForCausalLM.from_pretrained(name), {"input_ids": ids, "use_cache": False}


def resnet50(size=224):
    """The image is noise that is smooth at several scales, with the spread of a normalised photograph."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.randn(1, 3, cells, cells, generator=generator) for cells in (4, 16, 64))
    image = sum(torch.nn.functional.interpolate(layer, size, mode="bilinear") for layer in layers)
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), image / image.std()


def loss(output):
    """Cross entropy against the model's own likeliest answers, which needs no labels."""
    logits = output.logits.flatten(0, -2)
    return torch.nn.functional.cross_entropy(logits, logits.argmax(-1))
