"""Running the pipeline under Prefect. The flows in a workspace are built from these parts."""
