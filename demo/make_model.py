"""make_model.py FOLDER: a tiny random Llama with dropout, and a tokenizer for `w0` to `w124`."""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

words = ["<pad>", "<eos>", "<mask>", *(f"w{number}" for number in range(125))]
core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
special = {"pad_token": "<pad>", "eos_token": "<eos>", "mask_token": "<mask>"}
PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(sys.argv[1])

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=128,
    intermediate_size=384,  # makes the weights file large enough to be hard-linked
    num_hidden_layers=2,
    num_attention_heads=2,
    attention_dropout=0.1,
    pad_token_id=0,
    eos_token_id=1,
)
LlamaForCausalLM(config).save_pretrained(sys.argv[1])
