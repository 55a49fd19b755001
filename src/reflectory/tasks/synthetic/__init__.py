"""Generated problems, and the corpora that the lab's small models are pre-trained on."""
