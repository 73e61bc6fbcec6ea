"""The float64 reference, the bound of each element, and the verdict. docs/error-model.md explains the method."""
