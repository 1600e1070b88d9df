"""What the model is shown: prompts, pairs of them, and the files that they come in."""
