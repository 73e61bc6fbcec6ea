"""float64 formulas that read like their papers. They share no code with any subject."""
