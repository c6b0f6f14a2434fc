"""`python -m demur`, which is how torchrun starts it."""

from demur.cli import main

main()
