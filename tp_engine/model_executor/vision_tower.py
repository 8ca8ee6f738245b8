"""The forward pass of a vision tower on one rank. Every family's tower runs through this one class.

The tower holds one input at a time, and its hidden states stay in place between steps, so a step may run only
some of the layers. Patches are ordered by token: those that merge into one token are neighbouring rows.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from tp_engine.declarations.vision import COLOURS, PREFIX, TOWER_UPDATE, VisionSpec
from tp_engine.kernels.encoder.interface import EncoderAttention
from tp_engine.messages import Pixels
from tp_engine.model_executor.context import Context
from tp_engine.model_executor.patch_positions import patch_coordinates, position_terms, rope_rows


class VisionTower:
    """Encodes images into rows of the encoder cache."""

    def __init__(self, spec: VisionSpec, context: Context, piece: int) -> None:
        """A GEMM takes at most `piece` rows at a time."""
        self.spec = spec
        self.ops = context.ops
        self.collectives = context.collectives
        self.share = spec.share(context.shard.tp_size, context.shard.rank)
        self.hidden_size = context.shard.arch.hidden_size
        self.piece = min(piece, spec.max_patches)
        self.attention = EncoderAttention(
            spec.head_dim, 1.0 if spec.kind == "gemma4" else spec.head_dim**-0.5
        )

        weights = context.weights
        self.matrices = {it.removeprefix(PREFIX): weights.matrices[it] for it in _own(weights.matrices)}
        vectors = {it.removeprefix(PREFIX): weights.vectors[it] for it in _own(weights.vectors)}
        self.clip_bounds = {
            name: float(it) for name, it in vectors.items() if name.endswith(("_min", "_max"))
        }
        vectors["ones.weight"] = torch.ones(max(spec.width, spec.head_dim))  # For norms that have no weight.
        self.vectors = {name: it.to(self.ops.device) for name, it in vectors.items()}

        buffers = context.buffers
        self.states = buffers["vision.states"]  # [patches, width]: the residual stream
        self.normed = buffers["vision.normed"]
        self.update = buffers[TOWER_UPDATE]
        self.qkv = [buffers[f"vision.{name}"] for name in ("queries", "keys", "values")]
        self.attended = buffers["vision.attended"]
        self.bounds = buffers["vision.bounds"]
        self.cos_sin = buffers["vision.cos_sin"]
        self.counting = buffers["vision.counting"]  # 0, 1, 2 and so on.
        torch.arange(len(self.counting), out=self.counting)
        self.first = buffers["vision.first"]  # Flat scratch, for one piece of rows.
        self.second = buffers["vision.second"]
        self.clipped = buffers["vision.clipped"]
        self.cache = buffers["vision.cache"]  # [rows, (1 + deepstack levels) * hidden]

    def start(self, image: Pixels) -> None:
        """Embed an image's patches, in place of any image that the tower held."""
        spec = self.spec
        device = self.ops.device
        coordinates = patch_coordinates(spec, image.height, image.width)  # [patches, 2]
        count = len(coordinates)
        self.bounds[:count, 0] = 0
        self.bounds[:count, 1] = count
        if spec.rope_theta:
            self.cos_sin[:count].copy_(rope_rows(spec, coordinates))
        terms = [(rows.to(device), weights.to(device)) for rows, weights in position_terms(spec, coordinates)]
        scale, shift = (torch.tensor(it).to(device) for it in (image.scale, image.shift))
        if spec.kind == "gemma4":  # Its processor gives values from 0 to 1, and it reads -1 to 1.
            scale, shift = 2 * scale, 2 * shift - 1

        patches = self._patches(image)
        for rows in self._pieces(count):
            values = patches[rows].float().mul_(scale).add_(shift)  # [piece, y, x, colours]
            if spec.kind != "gemma4":  # A convolution's weights are [colours, frames, y, x].
                values = values.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, spec.frames, -1, -1)
            inputs = _view(self.first, len(values), spec.patch_values)
            inputs.view(values.shape).copy_(values)
            states = self._linear("patches", inputs, self.states[rows])
            for table_rows, weights in terms:
                table = self.vectors["positions.weight"].view(-1, spec.width)
                states.add_(table[table_rows[rows]].mul_(weights[rows, None]))
        if spec.kind == "pixtral":
            self._norm("first_norm", self.states[:count], self.states[:count])

    def run(self, layers: range, cache_rows: Tensor) -> None:
        """Run some layers on the image that the tower holds, and after the last layer the projector.

        `cache_rows` is int64 [tokens], and says where each token's embedding goes.
        """
        spec = self.spec
        count = len(cache_rows) * spec.merge_size**2
        for layer in layers:
            self._attend(f"layers.{layer}.", count)
            self._feed_forward(f"layers.{layer}.", count)
            if layer in spec.deepstack:
                self._project_deepstack(spec.deepstack.index(layer), count, cache_rows)
        if layers.stop == spec.layers:
            self._project(count, cache_rows)

    def _patches(self, image: Pixels) -> Tensor:
        """Cut an image into uint8 [patches, y, x, colours] on the device."""
        size, merge = self.spec.patch_size, self.spec.merge_size
        rows, columns = self.spec.token_grid(image.height, image.width)
        pixels = torch.frombuffer(bytearray(image.values), dtype=torch.uint8).to(self.ops.device)
        pixels = pixels.view(image.height, image.width, COLOURS)
        pixels = pixels[: rows * merge * size, : columns * merge * size]
        grid: Tensor = pixels.unflatten(1, (columns, merge, size)).unflatten(0, (rows, merge, size))
        return grid.permute(0, 3, 1, 4, 2, 5, 6).reshape(-1, size, size, COLOURS)

    # A layer

    def _attend(self, layer: str, count: int) -> None:
        spec = self.spec
        normed = self._norm(f"{layer}attention_norm", self.states[:count], self.normed[:count])
        queries, keys, values = (it[:count] for it in self.qkv)
        for rows in self._pieces(count):
            for name, out in (("q_proj", queries), ("k_proj", keys), ("v_proj", values)):
                self._clip(layer + name, self._linear(layer + name, normed[rows], out[rows]))
        if spec.kind == "gemma4":
            for name, x in ((f"{layer}q_norm", queries), (f"{layer}k_norm", keys), ("ones", values)):
                heads = x.view(-1, spec.head_dim)
                self._norm(name, heads, heads)
        if spec.rope_theta:
            for x in (queries, keys):
                self.ops.rope(x, spec.head_dim, self.cos_sin, self.counting[:count])
        attended = self.attended[:count]
        self.ops.encoder_attention(queries, keys, values, self.bounds[:count], self.attention, attended)
        for rows in self._pieces(count):
            self._linear(f"{layer}o_proj", attended[rows], self.update[rows])
        self._add_update(f"{layer}o_proj", f"{layer}attention_out_norm", count, self.share.splits_attention)

    def _feed_forward(self, layer: str, count: int) -> None:
        normed = self._norm(f"{layer}mlp_norm", self.states[:count], self.normed[:count])
        for rows in self._pieces(count):
            self._mlp(layer, self.spec.activation, normed[rows], self.update[rows])
        self._add_update(f"{layer}down_proj", f"{layer}mlp_out_norm", count, self.share.splits_mlp)

    def _mlp(self, prefix: str, activation: str, x: Tensor, out: Tensor) -> Tensor:
        """Run an MLP on one piece of rows. `out` may lie in the second scratch buffer."""
        width = self.matrices[f"{prefix}up_proj"].rows
        up = self._linear(f"{prefix}up_proj", x, _view(self.first, len(x), width))
        self._clip(f"{prefix}up_proj", up)
        if f"{prefix}gate_proj" in self.matrices:
            gate = self._linear(f"{prefix}gate_proj", x, _view(self.second, len(x), width))
            self._clip(f"{prefix}gate_proj", gate)
            self.ops.activate(gate, activation, up, up)
        else:
            self.ops.activate(up, activation, up)
        return self._linear(f"{prefix}down_proj", up, out)

    def _add_update(self, linear: str, norm: str, count: int, is_partial: bool) -> None:
        """Finish a block whose last linear layer has written the update, and add that to the states."""
        update = self.update[:count]
        if is_partial:
            self.collectives.run(TOWER_UPDATE)
        self._clip(linear, update)
        if self.spec.kind == "gemma4":
            self._norm(norm, update, update)
        self.ops.add(update, self.states[:count])

    # The projectors

    def _project(self, count: int, cache_rows: Tensor) -> None:
        spec = self.spec
        patches = self.states[:count]
        if spec.kind != "gemma4":
            eps = spec.projector_eps if spec.kind == "pixtral" else spec.norm_eps
            patches = self._norm("last_norm", patches, self.normed[:count], eps)
        joined = patches.view(len(cache_rows), spec.joined_width)
        for rows in self._pieces(len(cache_rows)):
            x = joined[rows]
            out = _view(self.second, len(x), self.hidden_size)
            match spec.kind:
                case "idefics3":
                    self._linear("projection", x, out)
                case "gemma3" | "gemma4":
                    self._linear("projection", self._pool(x), out)
                case "qwen3_vl":
                    self._mlp("merger.", spec.projector_activation, x, out)
                case "pixtral":
                    by_channel = _view(self.first, len(x), spec.joined_width)
                    by_channel.view(len(x), spec.width, -1).copy_(x.view(len(x), -1, spec.width).mT)
                    merged = self._linear("merging", by_channel, self.update[: len(x)])
                    self._mlp("merger.", spec.projector_activation, merged, out)
            self.cache[:, : self.hidden_size].index_copy_(0, cache_rows[rows], out)

    def _pool(self, joined: Tensor) -> Tensor:
        """Average each token's patches and normalize the mean, as Gemma does."""
        spec = self.spec
        mean = joined.view(len(joined), -1, spec.width).mean(1, dtype=torch.float32)
        if spec.kind == "gemma4":
            mean *= math.sqrt(spec.width)
        if spec.is_standardized:
            mean.sub_(self.vectors["std_bias"]).mul_(self.vectors["std_scale"])
        pooled = _view(self.first, len(joined), spec.width).copy_(mean)
        weight = self.vectors["pooled_norm.weight" if spec.kind == "gemma3" else "ones.weight"]
        self.ops.norm(pooled, weight[: spec.width], spec.projector_eps, pooled)
        return pooled

    def _project_deepstack(self, level: int, count: int, cache_rows: Tensor) -> None:
        prefix = f"deepstack.{level}."
        joined, normed = (it[:count].view(len(cache_rows), -1) for it in (self.states, self.normed))
        self._norm(f"{prefix}norm", joined, normed)
        columns = self.cache.narrow(1, (1 + level) * self.hidden_size, self.hidden_size)
        for rows in self._pieces(len(cache_rows)):
            out = _view(self.second, rows.stop - rows.start, self.hidden_size)
            self._mlp(prefix, self.spec.projector_activation, normed[rows], out)
            columns.index_copy_(0, cache_rows[rows], out)

    # Single operations

    def _pieces(self, count: int) -> Iterator[slice]:
        return (slice(first, min(first + self.piece, count)) for first in range(0, count, self.piece))

    def _linear(self, name: str, x: Tensor, out: Tensor) -> Tensor:
        if f"{name}.input_min" in self.clip_bounds:
            bounds = self.clip_bounds[f"{name}.input_min"], self.clip_bounds[f"{name}.input_max"]
            x = torch.clamp(x, *bounds, out=_view(self.clipped, *x.shape))
        self.ops.linear(x, self.matrices[name], out)
        return out

    def _clip(self, name: str, out: Tensor) -> None:
        """Clamp a linear layer's output, if it has bounds. A partial sum must be all-reduced first."""
        if f"{name}.output_min" in self.clip_bounds:
            out.clamp_(self.clip_bounds[f"{name}.output_min"], self.clip_bounds[f"{name}.output_max"])

    def _norm(self, name: str, x: Tensor, out: Tensor, eps: float | None = None) -> Tensor:
        weight = self.vectors[f"{name}.weight"][: x.shape[1]]
        eps = self.spec.norm_eps if eps is None else eps
        if self.spec.is_llama_like:
            self.ops.norm(x, weight, eps, out)
        else:
            self.ops.layer_norm(x, weight, self.vectors[f"{name}.bias"], eps, out)
        return out


def _own(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(PREFIX)]


def _view(scratch: Tensor, rows: int, columns: int) -> Tensor:
    return scratch[: rows * columns].view(rows, columns)
