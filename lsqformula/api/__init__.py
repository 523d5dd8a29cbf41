"""The names that users call. They document, label and delegate."""
