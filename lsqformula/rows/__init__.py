"""Which rows a job uses, and how they are numbered into folds and groups."""
