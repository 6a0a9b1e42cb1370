"""A checkpoint as a folder of files that never change, to which a save adds only what is new."""
