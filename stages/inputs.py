"""Check params.yaml, and write down what each stage depends on.

This runs first in every `dvc repro`. It hashes each stage's settings, the code that its script
imports and the files of yours that it reads, and writes the hashes under .plans/inputs/.
"""

from reflectory.stages.inputs import write_inputs

write_inputs()
