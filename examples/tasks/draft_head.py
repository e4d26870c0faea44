"""A draft head for speculative decoding, on the hidden states of a frozen language model.

From a position's hidden state and the token after it, the head guesses the token after that, and
how likely its guess is to be right. As a script, this file records the hidden states:

    python draft_head.py MODEL TEXT FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import muond

Sample = dict[str, Tensor]
LONGEST = 128


@torch.no_grad()
def record(model: Any, passages: list[list[int]], folder: Path) -> None:
    """Writes a file for each passage. Its first quarter is a prompt, and outside the loss."""
    folder.mkdir(parents=True)
    save_file({"weight": model.get_input_embeddings().weight}, folder / "embedding.safetensors")
    for number, passage in enumerate(passages):
        tokens = torch.tensor(passage[:LONGEST])
        hidden = model.eval().base_model(tokens[None]).last_hidden_state[0]
        sample = {"hidden": hidden[:-2], "next": tokens[1:-1], "target": tokens[2:].clone()}
        sample["mask"] = torch.arange(2, len(tokens)) >= len(tokens) // 4
        save_file(sample, folder / f"passage-{number:06}.safetensors")


class Passages:
    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("passage-*.safetensors"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Sample:
        return load_file(self.files[index])


def pad(samples: list[Sample]) -> Sample:
    """The padding's mask is false."""
    return {
        key: nn.utils.rnn.pad_sequence([sample[key] for sample in samples], batch_first=True)
        for key in samples[0]
    }


class DraftHead(nn.Module):
    def __init__(self, embedding: Tensor, width: int) -> None:
        super().__init__()
        vocab_size, target_width = embedding.shape
        self.embedding = nn.Embedding.from_pretrained(embedding)
        self.embedding_projection = nn.Linear(target_width, width, bias=False)
        self.hidden_projection = nn.Sequential(
            nn.RMSNorm(target_width), nn.Linear(target_width, width)
        )
        self.layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0.1, batch_first=True, norm_first=True
        )
        self.output = nn.Linear(width, vocab_size, bias=False)
        self.confidence = nn.Linear(width, 1)

    def forward(self, hidden: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        x = self.hidden_projection(hidden) + self.embedding_projection(self.embedding(tokens))
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        x = self.layer(x, future, is_causal=True)
        return self.output(x), self.confidence(x).squeeze(-1)


def loss(head: DraftHead, batch: Sample) -> tuple[Tensor, Tensor]:
    """Batches differ in their number of targets, so this gives a sum and a count."""
    mask = batch["mask"]
    logits, confidence = (own[mask] for own in head(batch["hidden"], batch["next"]))
    targets = batch["target"][mask]
    accepted = logits.argmax(1).eq(targets).float()
    muond.log(acceptance=accepted.mean())
    guessing = nn.functional.cross_entropy(logits, targets, reduction="sum")
    judging = nn.functional.binary_cross_entropy_with_logits(confidence, accepted, reduction="sum")
    return guessing + 0.1 * judging, mask.sum()


def build(states: str, width: int) -> muond.Task:
    return muond.Task(
        DraftHead(load_file(Path(states, "embedding.safetensors"))["weight"], width),
        train=Passages(Path(states)),
        loss=loss,
        collate=pad,
        heads=["embedding_projection", "output", "confidence"],
    )


if __name__ == "__main__":
    import transformers

    name, text, folder = sys.argv[1:]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    paragraphs = Path(text).read_text(encoding="utf-8").split("\n\n")[:1000]
    encoded = [tokens for tokens in tokenizer(paragraphs)["input_ids"] if len(tokens) >= 8]
    record(transformers.AutoModelForCausalLM.from_pretrained(name), encoded, Path(folder))
