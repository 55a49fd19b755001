"""One short file per published method. Importing a file registers its method."""

from reflectory.methods import dapo, direct_opd, grpo, opd, reflect_rl, seed, sft, w2s_opd

__all__ = ["dapo", "direct_opd", "grpo", "opd", "reflect_rl", "seed", "sft", "w2s_opd"]
