"""The files of images, each under the SHA-256 of its pixels."""

import hashlib
import io
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from reflectory.errors import ReflectoryError
from reflectory.images.references import Reference
from reflectory.storage import atomic_write

if TYPE_CHECKING:
    from PIL.Image import Image

NEW_IMAGES = "REFLECTORY_IMAGES"  # the variable that names the folder for them, also to workers
FOLDER = "images"  # beside a table that names some
MOST_BYTES = 50_000_000
MOST_PIXELS = 50_000_000
MOST_ELONGATION = 200  # Qwen's processors refuse more
# Pillow knows others, such as EPS, that it would start a program to read.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")

# Where images are looked for besides. True if whoever has our tables has that folder too.
_folders: dict[Path, bool] = {}
_hashes: dict[bytes, str] = {}  # by those of their files, since many rows may show one image


class BadImage(ValueError):
    def __init__(self, reason: str, cause: str) -> None:
        super().__init__(cause)
        self.reason = reason  # for which its row is dropped


def add(image: Any) -> str:
    """Check and store a file, its bytes or a Pillow image, and give its reference.

    The hash is that of its pixels, so it does not matter how they were saved or handed over.
    """
    content = _bytes_of(image)
    if (of_file := hashlib.sha256(content).digest()) not in _hashes:
        pixels = _decoded(content)
        _hashes[of_file] = hashlib.sha256(b"%d %d " % pixels.size + pixels.tobytes()).hexdigest()
    if not (path := _folder_for_new() / _hashes[of_file]).exists():
        with atomic_write(path) as scratch:
            scratch.write_bytes(content)
    return str(Reference(path.name))


def _bytes_of(image: Any) -> bytes:
    if isinstance(image, str | os.PathLike):
        try:
            with Path(image).open("rb") as file:
                return file.read(MOST_BYTES + 1)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadImage("missing_image", f"{image!s:.200} cannot be read ({cause})") from None
    if isinstance(image, bytes):
        return image
    if not is_pillows(image):
        raise TypeError(f"an image must be a path, bytes or a Pillow image, not {image!r:.60}")
    _require_bearable(*image.size)
    written = io.BytesIO()
    try:
        upright(image).save(written, "PNG", compress_level=3, icc_profile=None)
    except OSError as error:  # Pillow decodes an opened file only now
        raise BadImage("broken_image", f"it is damaged ({error})") from None
    return written.getvalue()


def is_pillows(value: Any) -> bool:
    return hasattr(value, "getbands")


def _decoded(content: bytes) -> "Image":
    from PIL import Image, UnidentifiedImageError

    if len(content) > MOST_BYTES:
        raise BadImage("image_too_large", f"its file has more than {MOST_BYTES:,} bytes")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
        _require_bearable(*image.size)
        # A phone's photo may have a second frame too, but only for its depth or brightness.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise BadImage("several_frames", "it has several pages or frames. Save each on its own")
        return upright(image)
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage("image_too_large", f"it has more than {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadImage("broken_image", f"its format is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # each format's decoder has errors of its own
        raise BadImage("broken_image", f"it is damaged ({error})") from None


def _require_bearable(width: int, height: int) -> None:
    size = f"it has {width:,} by {height:,} pixels"
    if width * height > MOST_PIXELS:
        raise BadImage("image_too_large", f"{size}, which is more than {MOST_PIXELS:,}")
    if max(width, height) > MOST_ELONGATION * min(width, height):
        raise BadImage("image_too_large", f"{size}, and is too thin for a model to read")


def upright(image: "Image") -> "Image":
    """In RGB, as a viewer shows it: turned as its camera says, and white where it is clear."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = image.convert("I").point(lambda level: level / 257)
    elif image.mode in ("I", "F"):  # these have no fixed white, so their own range is used
        low, high = cast(tuple[float, float], image.getextrema())  # it has one band
        image = image.convert("F").point(lambda level: (level - low) * (255 / (high - low or 1)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def path_of(reference: str) -> Path:
    """The original's file."""
    if found := _find(Reference.of(reference).sha256):
        return found
    raise ReflectoryError(
        f"The image {reference} is not in {', '.join(map(str, [*_folders, _folder_for_new()]))}. "
        "In a workspace, run `dvc pull` or `dvc repro`. From Python, read its rows again."
    )


def _find(sha256: str) -> Path | None:
    folders = *sorted(_folders, key=lambda folder: not _folders[folder]), _folder_for_new()
    return next((path for folder in folders if (path := folder / sha256).exists()), None)


def _folder_for_new() -> Path:
    return Path(os.environ.get(NEW_IMAGES) or ".reflectory/images").absolute()


def look_in(folder: Path, is_shared: bool = False) -> None:
    _folders[folder.absolute()] = is_shared or _folders.get(folder.absolute(), False)


def copy_to(folder: Path, references: Iterable[str]) -> None:
    """Those that are in no shared folder, so that a table is whole wherever it is taken."""
    for sha256 in {Reference.of(reference).sha256 for reference in references}:
        source, copy = _find(sha256), folder / sha256
        if source and not _folders.get(source.parent) and not copy.exists():
            with atomic_write(copy) as scratch:
                shutil.copyfile(source, scratch)


@contextmanager
def collecting_in(folder: Path) -> Iterator[None]:
    """New images go to this shared folder for a while."""
    earlier = os.environ.get(NEW_IMAGES, "")
    os.environ[NEW_IMAGES] = str(folder.absolute())
    look_in(folder, is_shared=True)
    try:
        yield
    finally:
        os.environ[NEW_IMAGES] = earlier
