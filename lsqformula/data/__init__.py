"""Where rows come from, what their columns hold, and their order in time. No formulas here."""
