"""Run diagnose on public checkpoints, which are downloaded, as fine-tuning starts.

They are not trained here. People fine-tune them every day, so an error would be false.
"""

import inspect
import textwrap
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
import transformers
from sklearn.datasets import load_sample_images
from torch import nn

from initlab import diagnose
from initlab.notebook import table

LANGUAGE_MODELS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
TEXT_ENCODERS = [
    "distilbert/distilbert-base-uncased",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
]
IMAGE_ENCODERS = [
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
]


def tokens(checkpoint: str) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    text = inspect.getsource(textwrap)
    return torch.tensor(tokenizer(text)["input_ids"][:256]).view(4, 64)


def starts() -> Iterator[tuple[str, nn.Module, torch.Tensor, torch.Tensor]]:
    """Yield each model with a batch and labels. Encoders get a new head."""
    auto: Any = transformers
    labels = torch.tensor([0, 1, 0, 1])
    for name in LANGUAGE_MODELS:
        model = auto.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        yield name, model, tokens(name), tokens(name)
    for name in TEXT_ENCODERS:
        model = auto.AutoModelForSequenceClassification.from_pretrained(name)
        yield name, model, tokens(name), labels
    photos = load_sample_images().images
    crops = [photo[-224:, left : left + 224] for left in (0, 400) for photo in photos]
    pixels = torch.stack(
        [torch.tensor(crop).permute(2, 0, 1) for crop in crops]
    ).float()
    for name in IMAGE_ENCODERS:
        model = auto.AutoModelForImageClassification.from_pretrained(
            name, num_labels=2, ignore_mismatched_sizes=True
        )
        yield name, model, (pixels - pixels.mean()) / pixels.std(), labels


def main() -> None:
    torch.manual_seed(0)
    rows = []
    for name, model, x, labels in starts():
        with_loss = diagnose(model, x, labels=labels, loss=attrgetter("loss"))
        verdicts = [
            ", ".join(f"{f.severity}: {f.kind}" for f in report.findings) or "quiet"
            for report in (diagnose(model, x), with_loss)
        ]
        rows.append([name, *verdicts])
    print(table(["Checkpoint", "diagnose", "diagnose, loss"], rows))


if __name__ == "__main__":
    main()
