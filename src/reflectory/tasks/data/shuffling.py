"""The control for a task with images: each problem is shown those of another."""

from collections.abc import Sequence
from functools import partial

from reflectory.images.references import REFERENCE, images_in
from reflectory.seeding import random_stream
from reflectory.tasks.reading.entries import Entry

_TEXTS = ("earlier", "question", "later")


def shuffle_images(entries: Sequence[Entry], seed: int) -> None:
    """In one cycle through all distinct images, so that none stays where it was."""
    texts = (getattr(entry, part) for entry in entries for part in _TEXTS)
    images = sorted({image for text in texts for image in images_in(text)})
    order = [images[n] for n in random_stream("shuffle_images", seed).permutation(len(images))]
    following = dict(zip(order, order[1:] + order[:1], strict=True))
    swapped = partial(REFERENCE.sub, lambda found: following[found[0]])
    for entry in entries:
        for part in _TEXTS:
            setattr(entry, part, swapped(getattr(entry, part)))
        entry.dialogue = ()  # its observations would show the first images
