"""Views decide what is built from the drawn steps. None knows where or how bytes are kept."""
