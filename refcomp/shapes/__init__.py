"""Sizes, symbols and the integer arithmetic on them."""
