"""Cross-products, solvers and other mathematics, on arrays alone: no pandas and no names."""
