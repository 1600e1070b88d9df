"""The only code that touches TransformerLens. One adapter hides which model class it is."""
