"""A language model's weights, from its checkpoint or its config, and the GEMMs that serve them."""
