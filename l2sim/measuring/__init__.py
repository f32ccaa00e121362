"""The model against measured times: scoring it, fitting it to a board, and timing kernels on a device."""
