"""Shortcuts that only a CPU takes. They change results only by rounding, so a reader may skip them.

The ways in are `cpu_decoding` for the sampler, `CpuShortcuts` for the learner, and
`keep_freed_memory` for a whole process.
"""
