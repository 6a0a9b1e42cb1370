"""Each layout finds the rows of one family of datasets."""
