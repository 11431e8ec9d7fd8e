"""Learn the rotation that makes a language model's activations easy to round to 4 bits, and report perplexity.

An RMSNorm commutes with any rotation of the residual stream, so one rotation can be folded into the weights at no
cost (Liu et al. 2024, SpinQuant). Here the inputs of attention and of the MLP are rounded, token by token, in the
rotated basis; weights are not. The rotation is trained on its rounding error, not on the model's loss.

The model is downloaded from Hugging Face by name. `--model random` needs no download, and only shows that this runs.
"""

import argparse
import contextlib
import pydoc_data.topics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torchgeowalk as gw

LARGEST = 7  # of the signed 4-bit integers that are used
CONTEXT, BATCH, LR = 256, 2048, 3.0


def load(name: str, text: str, device: str) -> tuple[Any, Tensor]:
    """A model of Llama's kind, and the text as rows of tokens."""
    model: Any
    if name == "random":
        sizes: dict[str, Any] = {
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
        }
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        tokens = list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    rows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    return model.to(device).eval().requires_grad_(False), rows[torch.randperm(len(rows))].to(device)


def python_manual() -> str:
    """English prose that every Python has."""
    return " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())


@contextlib.contextmanager
def intercepted(model: Any, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Apply ``change`` inside each block's two norms: after the normalisation, and before the gain."""

    def hook(norm: Any, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        return norm.weight * change(nn.functional.rms_norm(inputs[0], norm.weight.shape, eps=norm.variance_epsilon))

    with contextlib.ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.input_layernorm.register_forward_hook(hook))
            hooks.enter_context(layer.post_attention_layernorm.register_forward_hook(hook))
        yield


def activations(model: Any, rows: Tensor) -> Tensor:
    """``(tokens * norms, width)``."""
    seen = []

    def keep(x: Tensor) -> Tensor:
        seen.append(x.flatten(0, 1))
        return x

    with intercepted(model, keep):
        model.model(rows)
    return torch.cat(seen)


def rounding_error(x: Tensor) -> Tensor:
    """Of each token's entries. The gradient passes straight through the rounding, and so reaches only the scale."""
    scale = x.abs().max(-1, keepdim=True).values / LARGEST
    levels = (x / scale).detach()
    return (levels.round() - levels) * scale


def relative_error(x: Tensor, rotation: Tensor) -> Tensor:
    """The normalised activations have a mean square of 1."""
    return rounding_error(x @ rotation).square().mean()


def random_hadamard(n: int) -> Tensor:
    """A product of Hadamard matrices of orders 12 and 2 with random signs. Any other factor of n gets a random one."""
    squares = {k * k % 11 for k in range(1, 11)}  # Paley's construction
    twelve = torch.ones(12, 12)
    twelve[1:, 1:] = torch.tensor([[1.0 if (i - j) % 11 in squares else -1.0 for j in range(11)] for i in range(11)])
    result = torch.ones(1, 1)
    for factor in (twelve, torch.tensor([[1.0, 1], [1, -1]])):
        while n // len(result) % (3 if factor is twelve else 2) == 0 and n // len(result) % len(factor) == 0:
            result = torch.kron(result, factor / len(factor) ** 0.5)
    rest = nn.init.orthogonal_(torch.empty(n // len(result), n // len(result)))
    return torch.randn(n, 1).sign() * torch.kron(result, rest.contiguous())


def train(rotation: Callable[[], Tensor], optimizer: torch.optim.Optimizer, x: Tensor, steps: int) -> None:
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        relative_error(x[torch.randint(len(x), (BATCH,))], rotation()).backward()
        optimizer.step()
        scheduler.step()


def perplexity(model: Any, rows: Tensor, rotation: Tensor | None) -> float:
    def rounded(x: Tensor) -> Tensor:
        return x if rotation is None else x + rounding_error(x @ rotation) @ rotation.mT

    with intercepted(model, rounded):
        return float(torch.stack([model(row, labels=row).loss for row in rows.split(1)]).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name, a folder, or 'random'")
    parser.add_argument("--text", type=Path, help="a text file; by default Python's language reference")
    parser.add_argument("--rows", type=int, default=8, help=f"of {CONTEXT} tokens, to train on, and as many to test")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    text = arguments.text.read_text(encoding="utf-8") if arguments.text else python_manual()
    model, rows = load(arguments.model, text, arguments.device)
    if len(rows) < 2 * arguments.rows:
        parser.error(f"the text has {len(rows)} rows of {CONTEXT} tokens, but {2 * arguments.rows} are needed")
    training, test = rows[: arguments.rows], rows[-arguments.rows :]
    x = activations(model, training)
    n = x.shape[-1]
    hadamard = random_hadamard(n).to(x)

    rotation = nn.Parameter(hadamard.clone())
    group = {"params": [rotation], "manifold": gw.Stiefel(n, n)}
    optimizer = gw.optim.AnnealedLangevin([group], lr=LR, total_steps=arguments.steps, writer=arguments.out)
    train(lambda: rotation, optimizer, x, arguments.steps)

    held_out = activations(model, test[:2])
    print(f"{'unrounded':16} perplexity {perplexity(model, test, None):10.2f}")
    for name, matrix in {"no rotation": torch.eye(n), "random Hadamard": hadamard, "learned": rotation}.items():
        matrix = matrix.detach().to(x)
        error = relative_error(held_out, matrix)
        print(f"{name:16} perplexity {perplexity(model, test, matrix):10.2f}, relative squared error {error:.4f}")
    torch.save(rotation.detach().cpu(), arguments.out / "rotation.pt")
    print(f"Saved {arguments.out / 'rotation.pt'}")


if __name__ == "__main__":
    main()
