"""Gives a task's `evaluate` what its loss has collected, and sorts what that returns."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from muond._worker.failures import Refusal, valid_text
from muond.tasks import MOST_SCALARS, check_scalar_name

# A run's newest texts travel in one message.
_MOST_TEXTS = 256
_MOST_CHARACTERS = 1 << 17


class Judgement(NamedTuple):
    number_names: list[str]
    numbers: list[float]
    text_names: list[str]
    texts: list[str]


def joined(calls: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """By name, the values of all calls of `muond.collect`, along axis 0."""
    parts: dict[str, list[Any]] = {}
    for call in calls:
        for name, value in call.items():
            parts.setdefault(name, []).append(value)
    outputs = {}
    for name, own in parts.items():
        shapes = {tuple(part.shape[1:]) if torch.is_tensor(part) else None for part in own}
        if len(shapes) > 1:
            raise Refusal(
                "model.entry",
                f"its loss has collected {name} in shapes that differ past axis 0; flatten it, or "
                "collect it as a list",
            )
        is_list = shapes == {None}
        outputs[name] = [item for part in own for item in part] if is_list else torch.cat(own)
    return outputs


def add_results(judgement: Judgement, task: str, results: Any) -> None:
    if not isinstance(results, Mapping):
        what = type(results).__name__
        raise Refusal("model.entry", f"its evaluate gave a {what}, and must give a dict")
    for key, value in results.items():
        check_scalar_name(key, "evaluate cannot give")
        name = f"{task}/{key}" if task else key
        texts = [value] if isinstance(value, str) else value
        if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
            judgement.text_names.extend([name] * len(texts))
            judgement.texts.extend(map(valid_text, texts))
        elif isinstance(value, numbers.Real) or getattr(value, "shape", None) in ((), (1,)):
            judgement.number_names.append(name)
            judgement.numbers.append(float(value))
        else:
            raise Refusal(
                "model.entry",
                f"its evaluate gave {key} as a {type(value).__name__}, and may give a number, a "
                "text or a list of texts",
            )
    if len(judgement.numbers) > MOST_SCALARS:
        raise Refusal("model.entry", f"its evaluate may give at most {MOST_SCALARS} numbers")


def shortened(judgement: Judgement) -> Judgement:
    """Long texts must not cost a run its training."""
    names, texts = judgement.text_names[:_MOST_TEXTS], judgement.texts[:_MOST_TEXTS]
    room = _MOST_CHARACTERS // max(1, len(texts))
    texts = [text if len(text) <= room else text[:room] + " [...]" for text in texts]
    return judgement._replace(text_names=names, texts=texts)
