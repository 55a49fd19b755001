"""What a model reads: token ids, and the media that some of them stand for."""

from collections.abc import Sequence
from dataclasses import dataclass

Tokens = Sequence[int]


@dataclass(frozen=True)
class Media:
    """An image, say, known by its content. Nothing loads one, since only text is supported."""

    position: int  # of the first placeholder token that stands for it
    sha256: str  # in hexadecimal


@dataclass(frozen=True)
class ModelInput:
    ids: tuple[int, ...]
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def extended(self, ids: Tokens) -> "ModelInput":
        return ModelInput((*self.ids, *ids), self.media)

    def prefix(self, length: int) -> "ModelInput":
        return ModelInput(self.ids[:length], tuple(m for m in self.media if m.position < length))

    @property
    def prefix_key(self) -> tuple[int, ...]:
        """One number for each token. Two inputs may share work only as far as these agree.

        All images have the same placeholder ids, so ids alone would merge different ones.
        """
        if not self.media:
            return self.ids
        key = list(self.ids)
        for media in self.media:
            # Negative, so that it equals no token's id.
            key[media.position] = -1 - (int(media.sha256, 16) << 32 | self.ids[media.position])
        return tuple(key)
