"""One session on one store: what it lacks, the samples that come in, their scores and the rows of the cases."""
