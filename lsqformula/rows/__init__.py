"""Which rows a fit uses, and how they are numbered into folds and groups. No models here."""
