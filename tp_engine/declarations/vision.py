"""A vision tower as data: a vision transformer, and the projector that turns its output into embeddings."""

from dataclasses import dataclass
from typing import Literal

TowerKind = Literal["idefics3", "gemma3", "qwen3_vl", "pixtral", "gemma4"]


@dataclass(frozen=True)
class VisionSpec:
    """A model's vision tower. Its input is one image, or one tile of an image, and is cut into patches."""

    kind: TowerKind
    image_token_id: int  # The placeholder whose embeddings the tower's output replaces.
    patch_size: int
    merge_size: int  # A square of this many patches on a side becomes one token.
    max_patches: int  # Of one input. The tower's buffers are planned for it.
    image_size: int = 0  # The side of every input, or 0 if inputs may have any shape.

    @property
    def max_pixels(self) -> int:
        return self.max_patches * self.patch_size**2

    def token_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens that an input of this many pixels becomes."""
        side = self.patch_size * self.merge_size
        return height // side, width // side

    def span_length(self, height: int, width: int) -> int:
        """Return the positions that an input takes in a prompt. Pixtral ends each row with a text token."""
        rows, columns = self.token_grid(height, width)
        return rows * (columns + (self.kind == "pixtral"))

    def check(self, height: int, width: int, length: int) -> None:
        """Raise ValueError unless the tower can take an input of this size for a span of this length."""
        side = self.patch_size * self.merge_size
        size = f"The image was resized to {width}x{height} pixels"
        if self.image_size and (height, width) != (self.image_size, self.image_size):
            raise ValueError(f"{size}, but the model takes only {self.image_size}x{self.image_size}.")
        if not self.image_size and (not height * width or height % side or width % side):
            raise ValueError(f"{size}, but the model needs sides that are multiples of {side}.")
        if height * width > self.max_pixels:
            raise ValueError(f"{size}, but the engine has memory for {self.max_pixels} pixels in an image.")
        if length != self.span_length(height, width):
            raise ValueError(f"{size}, which is {self.span_length(height, width)} tokens and not {length}.")
