"""From a call's arguments to an estimate: learn the design, accumulate its Gram, solve."""
