"""From rows to answers: statistics, fronts and comparisons."""
