"""Where to act, on which tokens, and how: plain values that know no model."""
