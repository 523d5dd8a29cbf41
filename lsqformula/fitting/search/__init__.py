"""Many candidate models, scored from Grams that they share."""
