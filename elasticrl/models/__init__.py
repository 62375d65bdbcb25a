"""The model contract, and the generic encoders, cores and heads."""
