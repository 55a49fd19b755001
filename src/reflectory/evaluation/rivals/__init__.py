"""The prompts that someone would try before training, which a trained model has to beat."""
