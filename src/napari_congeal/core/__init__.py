"""Arrays in, arrays out: the solver and its result."""
