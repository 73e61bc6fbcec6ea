"""`harness mutate`: a subject with a fault planted in it, to see whether its check would notice."""
