"""The scikit-learn example as it is, and the language model's with a tiny random model."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from examples.order_records.__main__ import main


def test_ticket_labels(capsys):
    pytest.importorskip("sklearn")
    script = Path(runpy.run_module("examples.ticket_labels")["__file__"]).read_text()
    assert len(script.splitlines()) < 20 and "torch" not in script
    printed = capsys.readouterr().out
    assert "(100%) after predict" in printed and "requires.csv:" in printed.splitlines()[-1]


def test_order_records(tmp_path):
    letters = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    tokens.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokens, eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"vocab_size": len(letters), "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    results = main(["--model", str(tmp_path), "--records", "2"])
    assert results.mean("RecordProcessor", "valid %") == 100
    assert results.mean("free generation", "valid %") == 0
