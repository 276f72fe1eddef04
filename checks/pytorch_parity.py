#!/usr/bin/env python3
"""Compare the models' logits and gradients with PyTorch's, on every device.

    cargo build --release -p ferrofm-engine --example gradients
    checks/pytorch_parity.py target/release/examples/gradients

PyTorch runs the papers' formulas in float64, with autograd. It needs torch and safetensors.
"""

import argparse
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, linear, scaled_dot_product_attention

TOLERANCE = 1e-5
ATTENTION_HEAD_COUNT = 2

Weights = dict[str, Tensor]


def list_layers(weights: Weights, block: str, suffixes: list[str]) -> list[list[Tensor]]:
    """For each layer of `block`, its parameters with these `suffixes`."""
    layer_count = sum(name.startswith(f"{block}.") for name in weights) // len(suffixes)
    return [[weights[f"{block}.{index}.{suffix}"] for suffix in suffixes] for index in range(layer_count)]


def compute_cin_term(weights: Weights, x: Tensor) -> Tensor:
    maps, pooled = x, []
    for weight, bias in list_layers(weights, "cin", ["weight", "bias"]):
        maps = torch.einsum("bid,bjd,hij->bhd", maps, x, weight) + bias[:, None]
        pooled.append(maps.sum(2))
    return linear(torch.cat(pooled, 1), weights["head.cin.weight"])


def compute_attention_term(weights: Weights, x: Tensor) -> Tensor:
    suffixes = [f"{role}.weight" for role in ("query", "key", "value", "residual")]
    for *projections, residual in list_layers(weights, "attention", suffixes):
        heads = [linear(x, weight).view(*x.shape[:2], ATTENTION_HEAD_COUNT, -1) for weight in projections]
        query, key, value = (head.transpose(1, 2) for head in heads)
        attended = scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = (attended + linear(x, residual)).relu()
    return linear(x.mT.flatten(1), weights["head.attention.weight"])


def apply_linear_layer(weights: Weights, name: str, x: Tensor) -> Tensor:
    return linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def compute_mixture_term(weights: Weights, x: Tensor) -> Tensor:
    label_count = len(weights["head.bias"])
    gates = apply_linear_layer(weights, "gates", x).view(len(x), label_count, -1).softmax(2)
    experts = apply_linear_layer(weights, "experts.0", x).relu().view(len(x), gates.shape[2], -1)
    terms = []
    for index, mixture in enumerate((gates @ experts).unbind(1)):
        tower = apply_linear_layer(weights, f"towers.{index}", mixture).relu()
        terms.append(apply_linear_layer(weights, f"head.towers.{index}", tower))
    return torch.cat(terms, 1)


def pool_history(weights: Weights, name: str, rows: Tensor, candidate_row: Tensor) -> Tensor:
    """DIN's attention over the `rows` of one example's entries, newest last."""
    entries = rows[:, 1:]
    candidate = candidate_row[1:].expand_as(entries)
    recency = torch.arange(len(rows), 0, -1).double().rsqrt()[:, None]
    inputs = torch.cat([candidate, entries, recency, candidate * entries], 1)
    hidden = apply_linear_layer(weights, f"{name}.hidden", inputs).relu()
    return apply_linear_layer(weights, f"{name}.score", hidden)[:, 0].softmax(0) @ rows


def look_up_rows(weights: Weights, tensors: dict[str, Tensor]) -> Tensor:
    """Returns `[examples, fields, 1 + D]`, with each list pooled."""
    field_count = sum(name.startswith("inverse_indices/") for name in tensors)
    fields = [weights["table"][tensors[f"inverse_indices/{index}"].long()] for index in range(field_count)]
    candidate_indices = dict(tensors["history_fields"].long().view(-1, 2).tolist())
    for index in range(field_count):
        offsets = tensors[f"list_offsets/{index}"].long().tolist()
        lists = [fields[index][start:end] for start, end in pairwise(offsets)]
        if index in candidate_indices:
            name = f"history.{list(candidate_indices).index(index)}"
            examples = zip(lists, fields[candidate_indices[index]], strict=True)
            fields[index] = torch.stack([pool_history(weights, name, *example) for example in examples])
        elif lists:
            fields[index] = torch.stack([rows.sum(0) / max(len(rows), 1) for rows in lists])
    return torch.stack(fields, 1)


def compute_logits(weights: Weights, rows: Tensor, values: Tensor) -> Tensor:
    """Returns `[examples, labels]`."""

    def weigh_shared_term(block: str, term: Tensor) -> Tensor:
        return linear(term[:, None], weights.get(f"head.{block}.weight", torch.ones(1, 1).double()))

    x = rows[:, :, 1:]  # [examples, fields, D]
    hidden = torch.cat([x.flatten(1), values], 1)
    if "gates.weight" in weights:
        return weights["head.bias"] + compute_mixture_term(weights, hidden)

    logits = weights["head.bias"] + weigh_shared_term("linear", rows[:, :, 0].sum(1))
    if values.numel():
        logits = logits + linear(values, weights["linear.values.weight"])
    for weight, bias in list_layers(weights, "mlp", ["weight", "bias"]):
        hidden = linear(hidden, weight, bias).relu()
    logits = logits + linear(hidden, weights["head.mlp.weight"])

    if "head.cin.weight" in weights:
        return logits + compute_cin_term(weights, x)
    if "head.attention.weight" in weights:
        return logits + compute_attention_term(weights, x)
    return logits + weigh_shared_term("fm", (x @ x.mT).triu(1).sum((1, 2)))


def compute_errors(path: Path) -> dict[str, float]:
    """The logits' largest error, and each gradient's relative to its largest element."""
    tensors = {name: tensor.double() for name, tensor in load_file(path).items()}
    weights = {
        name.removeprefix("weight/"): tensor.requires_grad_()
        for name, tensor in tensors.items()
        if name.startswith("weight/")
    }
    logits = compute_logits(weights, look_up_rows(weights, tensors), tensors["values"]).T
    labels = tensors["labels"]
    example_weights = tensors["sample_weights"] * ~labels.isnan()
    loss = binary_cross_entropy_with_logits(
        logits + tensors["logit_offset"], labels.nan_to_num(), example_weights, reduction="sum"
    )
    errors = {"logits": (logits - tensors["logits"]).abs().max().item()}
    for name, gradient in zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True):
        error = (gradient - tensors[f"gradient/{name}"]).abs().max() / gradient.abs().max()
        errors[name] = error.item()
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gradients", help="the built `gradients` example")
    program = parser.parse_args().gradients
    has_passed = []
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([program, directory], check=True)
        for path in sorted(Path(directory).iterdir()):
            errors = compute_errors(path)
            worst_name = max(errors, key=errors.__getitem__)
            print(f"{path.stem}: the largest error is {errors[worst_name]:.1e}, in {worst_name}")
            has_passed.append(all(error <= TOLERANCE for error in errors.values()))
    if not has_passed or not all(has_passed):
        sys.exit(f"ferrofm and PyTorch differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
