"""The built-in back ends. They import refcomp, which loads them by name and never imports them."""
