"""Views of a run. Each is drawn from the contents of `results.json` alone, and none imports torch."""
