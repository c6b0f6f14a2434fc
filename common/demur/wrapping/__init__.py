"""A model from elsewhere as the one graph that a bundle holds. Only a torch model imports torch."""
