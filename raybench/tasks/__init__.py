"""The bridge to lm-eval, and the built-in tasks."""
