"""`make gpu-check`: holds a GPU's results against the CPU's, and measures its speed."""
