"""Takes the images out of a conversation, and finds their places in the rendered prompt.

A conversation is adapted to its template as plain text. So each image part is first replaced by an *anchor*,
a random word with the image's number, which stays with its text wherever that is moved. Just before
rendering, anchors become parts again if the template takes images, and the marks that it writes become
anchors.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from tp_engine.errors import InputError
from tp_engine.frontend.text.chat import Message, is_image_part, part_text

_ANCHOR_WORD = secrets.token_hex(8)
ANCHOR = re.compile(rf"{_ANCHOR_WORD}x(\d{{1,9}})x")
# This is put inside a mark that a message only spells. The prompt is tokenized in pieces that end at it, so
# that the mark stays text.
TOKEN_BREAK = secrets.token_hex(8)


class ImageSource(NamedTuple):
    """An image as the caller gave it."""

    value: Any  # A URL. From Python it may also be a file's bytes, a PIL image or an array.
    name: str  # What error messages call it.


def anchor(number: int) -> str:
    return f"{_ANCHOR_WORD}x{number}x"


def take_images(messages: Any) -> tuple[Any, list[ImageSource]]:
    """Return the messages with an anchor in place of each image part, and the images in order.

    Whatever is not a well-formed message is passed on, to be refused where messages are validated.
    """
    sources: list[ImageSource] = []
    if not isinstance(messages, list | tuple):
        return messages, sources
    taken = list(messages)
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple) or not any(map(is_image_part, content)):
            continue
        if message.get("role") == "assistant":
            raise InputError("An assistant's message cannot hold an image.", "messages")
        pieces = []
        for are_images, run in groupby(enumerate(content), key=lambda pair: is_image_part(pair[1])):
            if not are_images:
                where = f"messages[{index}].content"
                pieces.append("\n".join(part_text(part, f"{where}[{at}]", "messages") for at, part in run))
                continue
            for _, part in run:
                pieces.append(anchor(len(sources)))
                sources.append(_source_of(part, f"Image {len(sources) + 1}"))
        taken[index] = {**message, "content": "".join(pieces)}
    return taken, sources


def sources_in(multi_modal_data: object) -> list[ImageSource]:
    """Return the images of vLLM's `multi_modal_data`."""
    if not isinstance(multi_modal_data, Mapping) or multi_modal_data.keys() - {"image"}:
        raise InputError(
            "multi_modal_data must be a dict with only the key image. The engine takes no audio or video.",
            "multi_modal_data",
        )
    given = multi_modal_data.get("image", [])
    images = given if isinstance(given, list | tuple) else [given]
    return [ImageSource(image, f"Image {number}") for number, image in enumerate(images, 1)]


def _source_of(part: Mapping[str, Any], name: str) -> ImageSource:
    """Read an image part in the form of OpenAI's two APIs, Anthropic's, vLLM's or transformers'."""
    match part:
        case (
            {"image_url": {"url": str(url)} | str(url)}
            | {"source": {"type": "url", "url": str(url)}}
            | {"url": str(url)}
        ):
            return ImageSource(url, name)
        case {"source": {"type": "base64", "data": str(data)}}:
            return ImageSource(f"data:;base64,{data}", name)
        case {"image_pil": image} | {"image": image} if image is not None:
            return ImageSource(image, name)
    raise InputError(
        f"{name} has neither a URL nor base64 data. The engine stores no files, so it cannot read a file id.",
        "messages",
    )


@dataclass(frozen=True)
class ImageMarks:
    """How one model's prompts spell an image."""

    mark: str  # A template writes this once for each image, and it is expanded to the image's tokens.
    placeholder: str  # The token whose embeddings the tower's output replaces.
    before: str = ""  # A template writes these two around the mark.
    after: str = ""

    def quoted(self, value: Any) -> Any:
        """Return a JSON value with a TOKEN_BREAK inside every mark that its strings spell."""
        if isinstance(value, str):
            for token in (self.mark, self.placeholder):
                value = value.replace(token, token[:1] + TOKEN_BREAK + token[1:])
        elif isinstance(value, list | tuple):
            return list(map(self.quoted, value))
        elif isinstance(value, dict):
            return {self.quoted(key): self.quoted(item) for key, item in value.items()}
        return value

    def restore_parts(self, messages: list[Message], takes_parts: Callable[[Message], bool]) -> list[int]:
        """Turn anchors back into image parts, in place, and return the numbers of those images.

        Where the template takes no image parts, as is common in tool results, the anchor stays in the text.
        """
        numbers: list[int] = []
        for message in messages:
            pieces = ANCHOR.split(message["content"] or "")
            if len(pieces) == 1:
                continue
            if takes_parts(message):
                numbers += map(int, pieces[1::2])
                message["content"] = [
                    {"type": "image"} if index % 2 else {"type": "text", "text": piece}
                    for index, piece in enumerate(pieces)
                    if piece
                ]
            else:
                message["content"] = ANCHOR.sub(
                    lambda it: self.before + it[0] + self.after, message["content"]
                )
        return numbers

    def anchored(self, text: str, numbers: list[int], field: str) -> str:
        """Return the text with its marks replaced by the anchors of these images."""
        first, *rest = text.split(self.mark)
        if len(rest) != len(numbers):
            raise InputError(
                f"The prompt must have {self.mark} once for each image, but it has {len(rest)} for "
                f"{len(numbers)}.",
                field,
            )
        return first + "".join(anchor(number) + after for number, after in zip(numbers, rest, strict=True))
