"""Models as versioned JSON. Reading one never runs code from it."""
