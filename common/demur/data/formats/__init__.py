"""The files that labels come in: tables, box annotations, and the layouts of public data sets."""
