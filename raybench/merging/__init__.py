"""Making one store from several."""
