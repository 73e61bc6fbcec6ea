"""The records that a run stores: results, scans, recordings and saved failures. Nothing here imports torch."""
