"""What l2sim knows of each kernel framework: one module for each, with the commit that it was read from."""
