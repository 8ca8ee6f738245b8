"""Tool calls and reasoning in each model's own format: their grammar, and their parser."""
