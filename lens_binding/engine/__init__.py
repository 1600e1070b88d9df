"""Running the model: batching, and skipping whatever work an edit cannot affect."""
