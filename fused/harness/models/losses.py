"""What a lossy side loses, on English prose: the paragraphs of Python's own manual."""

import functools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_SHORTEST_PARAGRAPH = 200


@dataclass(frozen=True)
class Loss:
    words: str
    figures: dict[str, str]  # for a row's parameters


@functools.cache
def paragraphs() -> list[str]:
    blocks = (block for topic in topics.values() for block in topic.split("\n\n"))
    plain = (b for b in blocks if b[:1].isupper() and not re.search(r"[_=|(){}\[\]]", b))
    joined = (" ".join(block.replace("*", "").split()) for block in plain)
    return [text for text in dict.fromkeys(joined) if len(text) >= _SHORTEST_PARAGRAPH]


def figures_of(losses: Mapping[str, Loss], ours: str, rivals: Iterable[str]) -> dict[str, str]:
    theirs = ((rival, *each) for rival in rivals for each in losses[rival].figures.items())
    return losses[ours].figures | {f"{key} of {rival}": figure for rival, key, figure in theirs}


def tokenizer_of(name: str) -> Any:
    """None for a model that has none."""
    with suppress(Exception):
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # From a folder without its files, there comes one that knows only its special tokens.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None
    return None


def prose_tokens(tokenizer: Any, vocabulary: int) -> Tensor:
    """Without a tokenizer, the text's bytes."""
    text = "\n\n".join(paragraphs())
    if tokenizer is None:
        return torch.tensor(list(text.encode())) % vocabulary
    return torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def token_errors(exact: Tensor, lossy: Tensor) -> tuple[Tensor, Tensor]:
    """From (tokens, vocabulary) logits, each token's KL divergence and whether its top agrees."""
    wanted, got = exact.float().log_softmax(-1), lossy.float().log_softmax(-1)
    divergences = torch.where(wanted.isinf(), 0, wanted.exp() * (wanted - got)).sum(-1)
    return divergences, wanted.argmax(-1) == got.argmax(-1)


def token_loss(errors: Iterable[tuple[Tensor, Tensor]]) -> Loss:
    divergences, agreements = zip(*errors, strict=True)
    agreed = torch.cat(agreements).double()
    divergence, share = torch.cat(divergences).mean().item(), agreed.mean().item()
    return Loss(
        f"KL {divergence:.2g}, top token {share:.1%} of {len(agreed):,}",
        {"kl": f"{divergence:.4g}", "top_token": f"{share:.4f}"},
    )


def cosine_loss(pairs: Iterable[tuple[Tensor, Tensor]]) -> Loss:
    """From (exact, lossy) vectors, each (count, width)."""
    cosines = torch.cat([F.cosine_similarity(a.double(), b.double(), -1) for a, b in pairs])
    mean, least = cosines.mean().item(), cosines.min().item()
    return Loss(
        f"cosine {mean:.5f}, least {least:.5f} of {len(cosines):,}", {"cosine": f"{mean:.6f}"}
    )
