"""Offers the flows in Prefect's UI, and runs them when asked. `reflectory serve` starts this."""

from recipe import run_recipe
from sweep import run_sweep

from reflectory.flows import serve_flows

if __name__ == "__main__":
    serve_flows(run_recipe, run_sweep)
