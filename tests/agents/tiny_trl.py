"""Run in TRL's environment, in an empty folder. It makes a tiny model, and runs the example on that."""

import runpy
import sys

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl.chat_template_utils import qwen3_chat_template

# A whole call of the tool is one token, so that even an untrained model plays the game.
calls = [
    f'<tool_call>\n{{"name": "guess", "arguments": {{"number": {n}}}}}\n</tool_call>' for n in range(1, 10)
]
words = ["<unk>", "<pad>", "<|im_start|>", "<|im_end|>", *calls]
core = Tokenizer(models.BPE({word: at for at, word in enumerate([*words, *map(chr, range(128))])}, []))
core.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>")
tokenizer.add_tokens(["<|im_start|>", *calls])
tokenizer.chat_template = qwen3_chat_template
tokenizer.save_pretrained("tiny")

torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 1}
heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
model = Qwen3ForCausalLM(
    Qwen3Config(vocab_size=len(tokenizer), pad_token_id=1, eos_token_id=3, **sizes, **heads)
)
with torch.no_grad():
    # The model ends its turn after a call, and makes a call after anything else.
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    embedding[:, 0], embedding[4 : len(words), 0] = 1, -1
    head[4 : len(words), 0], head[3, 0] = 5, -5
model.save_pretrained("tiny")

script, sys.argv = sys.argv[1], ["trl_grpo.py", "--model=tiny", "--steps=2", "--max-tokens=140"]
runpy.run_path(script, run_name="__main__")
