"""Holds a model's default routes against what a traced forward pass shows."""

import math
import re
from collections import Counter

from muond.optim.routes import route
from muond.optim.settings import resolve
from muond.parameters.modules import describe
from support import oracle, zoo

# Where muond and the trace part ways on purpose: a pattern over "MODEL PARAMETER FINDING".
EXCEPTIONS = {
    r"deepseek_v4 .*gate.weight hidden": "a router that only weighs the experts that a hash picks",
    r"(_rel|pos_emb|_table) hidden on AdamW": "a table of positions that a matmul looks up",
    r"shared_expert_gate.* as router": "the gate of a shared expert, which is a router of one",
    r"\.w_g hidden on AdamW as scale": "a vector, which Newton-Schulz would only normalize",
    r"(rg_lru|aria_text.*fc2).* other axes": "a square that is read transposed, to the same update",
    r"timm/\w+_enc .* head on Muon": "the last layers of an encoder that has no head",
    r"_cc_.*conv_\w+.weight other axes": "CondConv's flattened filters, read as one for each row",
}


def _inner_stride(parameter):
    """Between neighbouring inputs of a matrix, in the tensor as it is stored."""
    order = parameter.axes or range(len(parameter.shape))
    last = [axis for axis in order if parameter.shape[axis] > 1][-1:] or [0]
    return math.prod(parameter.shape[last[0] + 1 :])


def _judge(parameter, found):
    """What the parameter is, and how muond's route is wrong for that, if it is."""
    name, is_muon = parameter.name, parameter.to == "muon"
    if name not in found.used:
        return "unused", None
    for kind, names in (("embedding", found.looked_up), ("head", found.heads)):
        if name in names:
            return kind, f"{kind} on Muon" if is_muon else None
    if name in found.routers:
        return "router", "router on Muon" if is_muon else None
    if name not in found.factors:
        return "table or gain", "table on Muon" if is_muon else None
    if not is_muon:
        return "hidden", f"hidden on AdamW as {parameter.described.role}"
    sums = found.factors[name]
    fits = [
        terms == parameter.cols and (stride in (None, _inner_stride(parameter)) or terms == 1)
        for terms, stride in sums
    ]
    return "hidden", "other axes" if sums and not any(fits) else None


def examine(name):
    """The counts of its matrices by kind, and its faults with the exception for each, or None."""
    model, inputs = zoo.build(name)
    found = oracle.trace(model, **inputs)
    counts, faults = Counter(), {}
    for parameter in route([*describe(model).values()], resolve({}, {}, [])):
        if len(parameter.shape) < 2 or parameter.to == "frozen":
            continue
        kind, fault = _judge(parameter, found)
        counts[kind] += 1
        if fault:
            line = f"{name} {parameter.name} {fault}"
            known = (why for pattern, why in EXCEPTIONS.items() if re.search(pattern, line))
            faults[f"{line} {list(parameter.shape)}"] = next(known, None)
    return counts, faults
