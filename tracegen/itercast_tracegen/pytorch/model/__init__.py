"""The user's model: how it is loaded and built, and its inputs and loss."""
