"""This module mixes tokens by Gated DeltaNet (Yang et al. 2024): a short causal convolution, and then a recurrence.

Each value head has a matrix S [key_dim, value_dim]. A token decays it, corrects what it recalls for the token's key,
and reads it with the token's query:  S = decay S;  S += beta k (v - k S);  output = q S.

A state is all that the recurrent layers remember of a prefix, as an fp32 tensor [layers, size]. Each layer's part holds
its matrices, and then the last inputs of its convolution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from burnish.kernels.pointwise import rms_norm, swiglu
from burnish.kernels.seam import Kernel
from burnish.kernels.segments import Level, Segments

EPS = 1e-6  # added to the squared length of a query or a key before it is normalised


class DeltaShape(NamedTuple):
    """A DeltaShape holds the sizes of a Gated DeltaNet layer. Adjacent value heads share a query and a key."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the convolution's kernel size

    @property
    def channels(self) -> int:
        """Return the width of a token's queries, keys and values, which lie side by side in that order."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def matrix_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim

    @property
    def size(self) -> int:
        """Return how many numbers one layer has in a state."""
        return self.matrix_size + (self.taps - 1) * self.channels

    def heads(self, qkv: Tensor) -> list[Tensor]:
        """Split [rows, channels] into queries, keys and values, each [rows, heads, dim]."""
        keys = self.key_heads * self.key_dim
        parts = qkv.split([keys, keys, self.channels - 2 * keys], 1)
        dims = self.key_dim, self.key_dim, self.value_dim
        return [part.unflatten(1, (-1, dim)) for part, dim in zip(parts, dims, strict=True)]

    def parts(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Split [states, size] into matrices [states, heads, key_dim, value_dim] and inputs [states, taps - 1, -1]."""
        matrices, inputs = states.split([self.matrix_size, self.size - self.matrix_size], 1)
        return matrices.unflatten(1, (-1, self.key_dim, self.value_dim)), inputs.unflatten(1, (-1, self.channels))


class StateLayout(Protocol):
    """A StateLayout says which state each row continues. It is to recurrent layers what a Layout is to attention."""

    def mix(self, layer: int, inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Convolve inputs [rows, channels] by weight [channels, taps], recur, and return [rows, heads, value_dim].

        `layer` counts only the recurrent layers. `log_decay` and `beta` are [rows, heads], in fp32.
        """


@dataclass(frozen=True)
class ScanLayout:
    """A ScanLayout reads segments of many rows: a token tree for the learner, or prompts for the sampler."""

    shape: DeltaShape
    segments: Segments
    sources: Sequence[Tensor] = ()  # the states that are given to the segments, after the empty one
    targets: Sequence[Tensor] = ()  # where the states that the segments keep are written

    def mix(self, layer: int, inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        given = torch.stack([beta.new_zeros(self.shape.size), *(state[layer] for state in self.sources)])
        matrices, earlier = self.shape.parts(given)
        earlier = earlier.flatten(0, 1).to(inputs.dtype)
        qkv = segment_conv(inputs, weight, earlier, self.segments)
        output, finals = delta_scan(qkv, log_decay, beta, matrices, self.shape, self.segments)
        if self.targets:
            last_inputs = torch.cat([earlier, inputs])[self.segments.windows.kept].float()
            _write(self.targets, layer, finals, last_inputs)
        return output


@dataclass(frozen=True)
class StepLayout:
    """A StepLayout decodes one token for each row, from the row's source state into its target, which may be the same.

    Tuned kernels find the states by address, so a CUDA graph depends on nothing but the number of rows. They neither
    read nor write at the address 0, which is that of every row that is padding.
    """

    shape: DeltaShape
    sources: Sequence[Tensor]
    targets: Sequence[Tensor]  # empty if nothing is to be written
    addresses: Tensor  # [rows, 2]: of each row's source and target

    @classmethod
    def of(cls, shape: DeltaShape, sources: Sequence[Tensor], targets: Sequence[Tensor], rows: int) -> "StepLayout":
        pairs = [(source.data_ptr(), target.data_ptr()) for source, target in zip(sources, targets, strict=True)]
        addresses = torch.tensor(pairs + [(0, 0)] * (rows - len(pairs)), device=sources[0].device)
        return cls(shape, sources, targets, addresses)

    def following(self) -> "StepLayout":
        """Return the layout of the next token, which updates the targets in place. The host does not wait for it."""
        return replace(self, sources=self.targets, addresses=self.addresses[:, 1:].repeat(1, 2))

    def read_only(self) -> "StepLayout":
        """Return a layout that gives the same output and changes no state, so that it can be run many times."""
        return replace(self, targets=(), addresses=F.pad(self.addresses[:, :1], (0, 1)))

    def mix(self, layer: int, inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        return delta_step(inputs, weight, log_decay, beta, self, layer)


@dataclass(frozen=True)
class JoinedStateLayout:
    """A JoinedStateLayout runs two layouts in one pass. `first` gets the first `rows` rows."""

    first: StateLayout
    rows: int
    second: StateLayout

    def mix(self, layer: int, inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        parts = (self.first, slice(self.rows)), (self.second, slice(self.rows, None))
        return torch.cat([each.mix(layer, inputs[rows], weight, log_decay[rows], beta[rows]) for each, rows in parts])


@Kernel
def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise each head of x [rows, heads, dim], and multiply by the SiLU of gate [rows, heads * dim]."""
    return swiglu(torch.cat([gate, rms_norm(x, weight, eps, x.dtype).flatten(1)], 1))


def _write(states: Sequence[Tensor], layer: int, matrices: Tensor, last_inputs: Tensor) -> None:
    for state, part in zip(states, torch.cat([matrices.flatten(1), last_inputs.flatten(1)], 1), strict=True):
        state[layer] = part


def _unit_heads(query: Tensor, key: Tensor, heads: int) -> list[Tensor]:
    """Normalise queries and keys in fp32, scale the queries, and repeat both for each value head."""
    query, key = (x * torch.rsqrt(x.square().sum(2, keepdim=True) + EPS) for x in (query.float(), key.float()))
    query, repeats = query * key.shape[2] ** -0.5, heads // key.shape[1]
    return [x[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for x in (query, key)]


@Kernel
def delta_step(
    inputs: Tensor, weight: Tensor, log_decay: Tensor, beta: Tensor, layout: StepLayout, layer: int
) -> Tensor:
    """Convolve and recur for one token of each row, and write the rows' target states."""
    shape, rows = layout.shape, len(layout.sources)
    matrices, earlier = shape.parts(torch.stack([state[layer] for state in layout.sources]))
    window = torch.cat([earlier, inputs[:rows, None].float()], 1)
    query, key, value = shape.heads(F.silu((window * weight.T).sum(1)).to(inputs.dtype))
    query, key = (x[:, :, None] for x in _unit_heads(query, key, shape.value_heads))
    matrices = matrices * log_decay[:rows, :, None, None].exp()
    matrices += key.mT * (beta[:rows, :, None, None] * (value[:, :, None] - key @ matrices))
    if layout.targets:
        _write(layout.targets, layer, matrices, window[:, 1:])
    return F.pad((query @ matrices)[:, :, 0], (0, 0, 0, 0, 0, len(inputs) - rows)).to(inputs.dtype)


@Kernel
def segment_conv(inputs: Tensor, weight: Tensor, earlier: Tensor, segments: Segments) -> Tensor:
    """Convolve each row with its ancestors, and apply SiLU. `earlier` holds the last inputs of each given state."""
    return over_windows(sliding_conv, inputs, weight, earlier, segments)


def over_windows(
    conv: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, weight: Tensor, earlier: Tensor, segments: Segments
) -> Tensor:
    """Put before each segment the inputs that precede it, so that one `conv` along the rows serves every segment."""
    # Unlike index_select, an embedding sums the gradients of a repeated row in one order.
    lined_up = F.embedding(segments.windows.rows, torch.cat([earlier, inputs]))
    return conv(lined_up, weight).index_select(0, segments.windows.first)


def sliding_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Return, for each row, the SiLU of the convolution of the window that begins at that row."""
    padded = F.pad(x.float(), (0, 0, 0, weight.shape[1] - 1))
    terms = [padded[tap : tap + x.shape[0]] * weight[:, tap] for tap in range(weight.shape[1])]
    return F.silu(sum(terms[1:], terms[0])).to(x.dtype)


@Kernel
def delta_scan(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, given: Tensor, shape: DeltaShape, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Recur over segments from the `given` matrices. Return each row's output, and the matrices that are kept."""
    return over_levels(_chunk, qkv, log_decay, beta, given, shape, segments.chunked)


def over_levels(
    scan: Callable[..., tuple[Tensor, Tensor]],
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    given: Tensor,
    shape: DeltaShape,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    """Call `scan` on each level of the segments, with a copy for each segment of the matrices that it continues.

    Only the inputs are saved for the backward pass. Matrices are large, and no token budget counts them.
    """
    order, restore = segments.level_order
    sizes = [sum(level.lengths) for level in segments.levels]

    def run(*by_row: Tensor) -> tuple[Tensor, Tensor]:
        matrices, outputs, kept = given, [], dict[int, Tensor]()
        by_level = [x.index_select(0, order).split(sizes) for x in by_row]
        for level, qkv, *gates in zip(segments.levels, *by_level, strict=True):
            forked = F.embedding(level.parents, matrices.flatten(1)).view(-1, *given.shape[1:])
            output, matrices = scan(*shape.heads(qkv), *gates, forked, level)
            outputs.append(output)
            kept |= {number: matrices[place].detach().clone() for number, place in level.kept.items()}
        finals = torch.stack([kept[number] for number in segments.kept]) if kept else given[:0]
        return torch.cat(outputs).index_select(0, restore), finals

    if not torch.is_grad_enabled():
        return run(qkv, log_decay, beta)
    return checkpoint(run, qkv, log_decay, beta, use_reentrant=False, preserve_rng_state=False)


def _chunk(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, matrices: Tensor, level: Level
) -> tuple[Tensor, Tensor]:
    """Recur over a level of short segments, padded with tokens that neither decay nor correct the matrices.

    Each token's correction depends linearly on those before it, so one triangular solve finds them all.
    """
    (rows, real), dtype = level.padded, value.dtype
    by_row = *_unit_heads(query, key, value.shape[1]), value.float(), log_decay[..., None], beta[..., None]
    query, key, value, log_decay, beta = (  # each [segments, heads, longest, dim]
        F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(0, rows).unflatten(0, (len(matrices), -1)).transpose(1, 2)
        for x in by_row
    )
    since_start = log_decay.cumsum(2)
    between = (since_start - since_start.mT).tril(-1).exp().tril()  # the decay from each token to each later one
    errors = beta * (value - since_start.exp() * (key @ matrices))
    corrections = torch.linalg.solve_triangular(
        beta * (key @ key.mT) * between, errors, upper=False, unitriangular=True
    )
    output = since_start.exp() * (query @ matrices) + (query @ key.mT * between) @ corrections
    matrices = since_start[:, :, -1:].exp() * matrices + (key * between[:, :, -1, :, None]).mT @ corrections
    return output.transpose(1, 2).flatten(0, 1).index_select(0, real).to(dtype), matrices
