"""What a reference shows."""

import base64
import io
from functools import lru_cache
from typing import TYPE_CHECKING

from reflectory.images.references import Reference
from reflectory.images.store import path_of, upright

if TYPE_CHECKING:
    from PIL.Image import Image


def picture(reference: str) -> "Image":
    """A part is enlarged until it is as wide or as high as its original."""
    from PIL import Image

    with Image.open(path_of(reference)) as file:
        image = upright(file)
    shown = Reference.of(reference)
    if not shown.box:
        return image
    part = image.crop(shown.box)
    scale = min(image.width / part.width, image.height / part.height)
    part = part.resize((round(part.width * scale), round(part.height * scale)))
    part = part.rotate(-90 * shown.turns, expand=True)
    return part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if shown.is_mirrored else part


@lru_cache(maxsize=2**18)
def size_of(reference: str) -> tuple[int, int]:
    return picture(reference).size


def data_url(reference: str, longest_side: int | None = None, is_exact: bool = False) -> str:
    """Only its pixels, and none of what a camera notes beside them, such as the place."""
    image, written = picture(reference), io.BytesIO()
    with path_of(reference).open("rb") as file:
        is_photo = file.read(2) == b"\xff\xd8"  # as a PNG, it would grow tenfold
    if longest_side:
        image.thumbnail((longest_side, longest_side))
    image.info.clear()
    image.save(written, kind := "jpeg" if is_photo and not is_exact else "png", quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(written.getvalue()).decode()}"
