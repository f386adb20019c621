"""A small language model turns orders into records: freely, under a schema, and under rules."""

from __future__ import annotations

import argparse
import json
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kcompile
from examples.common import Results
from examples.common.options import positive

COURIERS = ("bike", "van", "post")
SHOTS = 3
BATCH = 16


def make_order(rng: random.Random) -> tuple[str, dict[str, Any]]:
    """A message and its record. It never says the total, nor that express orders are prepaid."""
    counts = {item: rng.randint(1, 9) for item in ("teas", "coffees", "cakes")}
    (courier, backup), express = rng.sample(COURIERS, 2), rng.random() < 0.5
    prepaid = express or rng.random() < 0.5
    items = ", ".join(f"{counts[item]} {item}" for item in rng.sample(sorted(counts), 3))
    terms = "Express." if express else "No hurry, prepaid." if prepaid else "No hurry, unpaid."
    record = {**counts, "total": sum(counts.values()), "courier": courier, "backup": backup}
    record |= {"express": express, "prepaid": prepaid}
    return f"{items}. Send by {courier}, or else by {backup}. {terms}", record


class SchemaProcessor:
    """llguidance, with the same keys, layout and values, but with no rule across fields."""

    def __init__(self, rules: kcompile.Rules, tokenizer: Any, vocabulary: int) -> None:
        import llguidance.hf

        fields = {
            output.name: {"enum": list(output.domain.values) if output.domain else [False, True]}
            for output in rules.layout.outputs
        }
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        schema |= {"additionalProperties": False, "x-guidance": layout}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(schema))
        tokens = llguidance.hf.from_tokenizer(tokenizer, vocabulary)
        self.fresh, self.matchers = llguidance.LLMatcher(tokens, grammar), []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for matcher, token in zip(self.matchers, input_ids[:, -1].tolist(), strict=False):
            if not matcher.is_stopped():
                matcher.consume_token(token)
        self.matchers = self.matchers or [self.fresh.deep_copy() for _ in input_ids]
        biases = bytearray().join(matcher.compute_logit_bias() for matcher in self.matchers)
        allowed = torch.frombuffer(biases, dtype=torch.uint8).view_as(scores)
        return scores.masked_fill(allowed == 0, -torch.inf)


class Timed:
    """A processor, with the CPU seconds that it took and the tokens that it masked for."""

    def __init__(self, processor: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.processor, self.seconds, self.tokens = processor, 0.0, 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        start = time.process_time()
        scores = self.processor(input_ids, scores)
        self.seconds += time.process_time() - start
        self.tokens += len(scores)
        return scores


def write(model: Any, tokenizer: Any, prompts: list[str], timed: Timed, most: int) -> list[str]:
    """Greedily, up to the first closing brace, so that free generation need not know to stop."""
    texts = []
    for start in range(0, len(prompts), BATCH):
        batch = tokenizer(prompts[start : start + BATCH], return_tensors="pt", padding=True)
        if isinstance(timed.processor, SchemaProcessor):
            timed.processor.matchers = []
        tokens = model.generate(
            **batch,
            logits_processor=[timed],
            max_new_tokens=most,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
            stop_strings="}",
            tokenizer=tokenizer,
        )[:, batch.input_ids.shape[1] :]
        written = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        texts += ["".join(text.partition("}")[:2]) for text in written]
    return texts


def scored(processor: kcompile.RecordProcessor, text: str, truth: dict[str, Any]) -> list[float]:
    """Whether the record is well formed and valid, its share of right fields, and if all are."""
    try:
        fields = json.loads(text)
        right = sum(fields.get(name) == value for name, value in truth.items()) / len(truth)
    except (ValueError, AttributeError):
        right = 0.0
    try:
        return [1, bool(processor.rules.satisfied(processor.parse(text))), right, right == 1]
    except kcompile.InputError:
        return [0, 0, right, 0]


def main(argv: Sequence[str] | None = None) -> Results:
    parser = argparse.ArgumentParser(prog="python -m examples.order_records", description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--records", type=positive, default=32, help="default: %(default)s")
    arguments, rng = parser.parse_args(argv), random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    orders = [make_order(rng) for _ in range(SHOTS + arguments.records)]
    shown, asked = orders[:SHOTS], orders[SHOTS:]
    lead = "".join(f"Order: {text}\n{json.dumps(record)}\n\n" for text, record in shown)
    prompts = [f"{lead}Order: {text}\n" for text, _ in asked]

    rules = kcompile.compile(Path(__file__).with_name("rules.kr"))
    ours = kcompile.RecordProcessor(rules, tokenizer)
    methods: dict[str, Any] = {"free generation": lambda _, scores: scores}
    try:
        methods["llguidance"] = SchemaProcessor(rules, tokenizer, model.config.vocab_size)
    except ModuleNotFoundError:
        print("to compare with a JSON schema: pip install llguidance")
    methods["RecordProcessor"], results = ours, Results()
    for method, processor in methods.items():
        texts = write(model, tokenizer, prompts, timed := Timed(processor), ours.max_tokens)
        marks = [scored(ours, text, truth) for text, (_, truth) in zip(texts, asked, strict=True)]
        names = ("well formed %", "valid %", "right fields %", "all right %")
        metrics = dict(zip(names, 100 * torch.tensor(marks).double().mean(0), strict=True))
        results.add(method, {**metrics, "ms a token": 1e3 * timed.seconds / timed.tokens})
        print(f"  {asked[0][0]}\n  {texts[0]!r}")
    print(f"\n{results}")
    return results


if __name__ == "__main__":
    main()
