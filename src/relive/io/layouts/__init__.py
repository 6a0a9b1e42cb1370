"""Each layout takes a source and the read's options, and returns the `Dataset` that it found."""
