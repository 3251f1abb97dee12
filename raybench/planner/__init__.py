"""From a sweep to its cases, their keys, and the engines that they need."""
