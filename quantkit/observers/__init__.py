"""One pass over the samples into mergeable statistics, and from those to encodings."""
