"""Compare every model with the one that it started from.

It reads the stored replies, probes and training records, writes reports/summary.json and
reports/index.html, and prints the verdict.
"""

from reflectory.stages import running_stage
from reflectory.stages.report import make_report, print_results

with running_stage() as stage:
    make_report(stage)
print_results()
