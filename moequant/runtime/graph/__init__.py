"""`generate` on a GPU, where launching a step's kernels one by one would take far longer than running them."""
