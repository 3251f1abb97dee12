"""Tool selection: the data file, the torch dataset and the lm-eval task."""
