"""What lies behind a `Buffer`: its settings, the storage of its steps, and the writing of them."""
