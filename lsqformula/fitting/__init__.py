"""The work behind each call: one fit, its validation, searches, groups and windows."""
