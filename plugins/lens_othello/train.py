"""Train an Othello-GPT on random games: python -m lens_othello.train --out FOLDER.

The target after each move is the uniform distribution over the legal moves. That is the expectation
of the published model's next-move loss, with less noise. The model never sees a board.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
import tyro
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

import lens_binding as lb
from lens_othello.games import Games
from lens_othello.network import CONTEXT, Network, Weights

CHECKPOINT = "checkpoint.safetensors"
TRAINING, VALIDATION = 1, 2  # streams of games, apart from those of a plain seed
WARM_UP, DECAYING_SHARE, MOMENTUM = 50, 0.6, 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's coefficients (Jordan et al. 2024)


@dataclass(frozen=True, kw_only=True)
class Training(Network):
    """Train an Othello-GPT. Run it again with the same flags to resume."""

    out: Path
    """The folder for the model and its checkpoint."""
    steps: int = 12_000
    batch: int = 48
    """Games a step. No game is used twice."""
    matrix_rate: float = 0.012
    """Muon's learning rate, for the blocks' matrices."""
    other_rate: float = 0.006
    """Adam's, for the rest."""
    decay: float = 0.02
    """The matrices' weight decay."""
    save_every: int = 200
    seed: int = 0
    device: str = "cpu"

    def run(self, stop_after: int | None = None) -> float:
        """Train, up to an earlier step if one is given. Returns the validation legal-move rate."""
        if (
            min(self.layers, self.heads, self.steps, self.batch, self.save_every) < 1
            or self.width % self.heads
        ):
            raise lb.LensError("Give positive sizes, and a width that the heads divide.")
        done, weights, moments = self._resume()
        last = min(self.steps, stop_after or self.steps)
        with tqdm(total=self.steps, initial=done, unit="step", mininterval=5) as bar:
            while done < last:
                # Games come in blocks that begin at checkpoints, so resuming changes none of them.
                block, offset = divmod(done, self.save_every)
                games = Games.random(self.save_every * self.batch, [self.seed, TRAINING, block])
                for start in range(offset, min(self.save_every, offset + last - done)):
                    self._step(
                        weights, moments, games[start * self.batch : (start + 1) * self.batch], done
                    )
                    done += 1
                    bar.update()
                self._save(done, weights, moments)
                bar.set_postfix(legal=f"{self._legal_rate(weights, 100):.2%}")
        self.export(weights, self.out)
        return self._legal_rate(weights, 1000)

    def _step(self, weights: Weights, moments: Weights, games: Games, step: int) -> None:
        logits, legal = self._predict(weights, games)
        loss = torch.nn.functional.cross_entropy(logits, legal / legal.sum(1, keepdim=True))
        gradients = torch.autograd.grad(loss, list(weights.values()))
        pace = min((step + 1) / WARM_UP, 1, (1 - step / self.steps) / DECAYING_SHARE)
        with torch.no_grad():
            for (name, tensor), gradient in zip(weights.items(), gradients, strict=True):
                mean, square = moments[name]
                mean.lerp_(gradient, 1 - MOMENTUM)
                if tensor.ndim == 2 and ".h." in name:
                    direction = orthogonalised(gradient.lerp(mean, MOMENTUM))
                    tensor.sub_(
                        direction.add_(tensor, alpha=self.decay), alpha=pace * self.matrix_rate
                    )
                else:
                    square.lerp_(gradient.square(), 1 - MOMENTUM)
                    tensor.addcdiv_(mean, square.sqrt() + 1e-10, value=-pace * self.other_rate)

    def _predict(self, weights: Weights, games: Games) -> tuple[Tensor, Tensor]:
        """The logits and the legal tokens, wherever a move follows."""
        tokens, legal = (
            torch.as_tensor(array[:, :CONTEXT], device=self.device)
            for array in (games.tokens(), games.legal_tokens())
        )
        goes_on = legal.any(-1)
        return self.logits(weights, tokens)[goes_on], legal[goes_on]

    @torch.no_grad()
    def _legal_rate(self, weights: Weights, n: int) -> float:
        logits, legal = self._predict(weights, Games.random(n, [self.seed, VALIDATION]))
        return float(legal.gather(1, logits.argmax(1, keepdim=True)).float().mean())

    def _recipe(self) -> str:
        return json.dumps({k: v for k, v in asdict(self).items() if k not in ("out", "device")})

    def _resume(self) -> tuple[int, Weights, Weights]:
        path, weights = self.out / CHECKPOINT, self.initial_weights(self.seed)
        done, state = 0, {name: torch.stack([w, 0 * w, 0 * w]) for name, w in weights.items()}
        if path.exists():
            with safetensors.safe_open(path, "pt") as file:
                done, recipe = int(file.metadata()["step"]), file.metadata()["recipe"]
            if recipe != self._recipe():
                raise lb.LensError(
                    f"{path} was trained with {recipe}. Use those, or another folder."
                )
            state = safetensors.torch.load_file(path)
        elif (self.out / "model.safetensors").exists():
            raise lb.LensError(f"{self.out} holds a model already. Choose another folder.")
        weights = {
            name: state[name][0].to(self.device, copy=True).requires_grad_() for name in weights
        }
        return done, weights, {name: state[name][1:].to(self.device, copy=True) for name in weights}

    def _save(self, done: int, weights: Weights, moments: Weights) -> None:
        state = {
            name: torch.cat([w.detach()[None], moments[name]]).cpu() for name, w in weights.items()
        }
        draft = self.out / f".{CHECKPOINT}"
        self.out.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(state, draft, {"step": str(done), "recipe": self._recipe()})
        draft.replace(self.out / CHECKPOINT)


def orthogonalised(matrix: Float[Tensor, "row column"]) -> Float[Tensor, "row column"]:
    """The matrix with its singular values near 1. PyTorch's Muon uses bfloat16, slow on a CPU."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-12), NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


if __name__ == "__main__":
    try:
        print(f"Legal top moves on 1,000 held-out games: {tyro.cli(Training).run():.2%}")
    except lb.LensError as error:
        sys.exit(f"error: {error}")
