"""Run both tools on every language model in transformers, shrunk, at its own start.

These are not trained here. They test that unfamiliar code raises nothing, and show
which findings a widely used start gets.
"""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto as auto

from initlab import calibrate_, diagnose

MOST_PARAMETERS = 40_000_000
# Families name their sizes differently; each takes those that it knows.
SIZES = {
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "dim", "embedding_size"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff"], 128),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 128),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_hidden_layers", "num_key_value_heads"], 4),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **{"moe_intermediate_size": 32, "head_dim": 16, "rotary_dim": 8},
    **{"vocab_size": 512, "pad_token_id": 0},
}
KINDS: dict[str, tuple[Any, Any]] = {
    "causal": (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (auto.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (
        auto.AutoModelForSeq2SeqLM,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}


def shrunk(builder: Any, family: str) -> nn.Module | None:
    default = transformers.AutoConfig.for_model(family)
    derived = {n for n in SIZES if isinstance(getattr(type(default), n, 0), property)}
    sizes = {n: SIZES[n] for n in SIZES.keys() - derived if hasattr(default, n)}
    config = transformers.AutoConfig.for_model(family, **sizes)
    with torch.device("meta"):
        if builder.from_config(config).num_parameters() > MOST_PARAMETERS:
            return None
    torch.manual_seed(0)
    model: nn.Module = builder.from_config(config).train()
    return model


def models() -> Iterator[tuple[str, nn.Module, dict[str, Any]]]:
    """Yield each model that can be shrunk and then runs, with a batch for it."""
    tokens = torch.randint(5, 200, (4, 16), generator=torch.manual_seed(0))
    for kind, (builder, families) in KINDS.items():
        batch = {"input_ids": tokens}
        if kind == "seq2seq":
            batch["decoder_input_ids"] = tokens.flip(1)
        for family in families:
            try:
                if (model := shrunk(builder, family)) is None:
                    continue
                model(**batch)
            except Exception:  # Its sizes must fit together in some way of their own.
                continue
            yield f"{family} ({kind})", model, batch


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    verdicts, passes = Counter[str](), Counter[int]()
    for name, model, batch in models():
        findings = diagnose(model, **batch).findings
        verdicts[findings[0].severity if findings else "quiet"] += 1
        for finding in findings:
            print(f"{name}: {finding.severity}, {finding.kind}, in {finding.module}")
        passes[calibrate_(model, **batch).passes] += 1
    print(f"\n{verdicts.total()} models. diagnose: {dict(verdicts)}")
    print(f"calibrate_, by number of passes: {dict(sorted(passes.items()))}")


if __name__ == "__main__":
    main()
