"""Running cases: the scheduler, the engines on Ray, and the books that the driver keeps."""
