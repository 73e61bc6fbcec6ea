"""Builds the small models of transformers.yaml. Their weights are random, so nothing is downloaded."""

from functools import partial

import transformers

SMALL = {"vocab_size": 8, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}


def model(attention, model_type, **config):
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **config)
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


eager = partial(model, "eager")
sdpa = partial(model, "sdpa")


def padding(attention_mask):
    """A padding token may have no key to attend to, and the implementations then give it different values."""
    return ~attention_mask[:, :, None]
