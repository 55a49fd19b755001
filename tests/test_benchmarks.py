import json
import subprocess
import sys

import pytest
from workspaces import CHECKOUT


@pytest.mark.slow
def test_both_sides_of_the_benchmark_do_the_same_work():
    options = ["--model", "tiny", "--micro-batches", "8", "--workloads", "grpo", "opd", "--json"]
    command = [sys.executable, CHECKOUT / "benchmarks/against_trl.py", *options]
    results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [result["workload"] for result in results] == ["grpo", "opd"]
    for result, replies in zip(results, (32, 16), strict=True):
        for side in (result["ours"], result["trl"]):
            assert side["seconds"] > 0
            assert 0.85 * 64 * replies < side["tokens"] <= 64 * replies
