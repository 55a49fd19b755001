"""Everything that knows about params.yaml, DVC, MLflow or Prefect."""
