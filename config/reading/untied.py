"""The same links, but each of eight loops has its own blocks."""

untied = True
depth_sampling = "fixed"
n_loops = 8
test_loops = 0
