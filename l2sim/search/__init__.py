"""Questions that take many runs to answer: tuning a kernel, advising on one, and studying a chip."""
