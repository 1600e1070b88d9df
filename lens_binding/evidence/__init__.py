"""From numbers to verdicts: splits, intervals and claims."""
