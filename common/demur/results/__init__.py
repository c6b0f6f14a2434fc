"""The results table, each study's outcome, and the words shown to people. Nothing here imports torch."""
