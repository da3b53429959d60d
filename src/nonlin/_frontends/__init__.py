"""One front end for each array library: it unwraps arrays, allocates results and connects to autodiff."""
