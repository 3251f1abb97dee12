"""Who does what next, and what is tried again. Plain logic, which knows neither Ray nor the store."""
