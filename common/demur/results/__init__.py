"""A study's one record, its words, and the tables and the folder that it is written to."""
