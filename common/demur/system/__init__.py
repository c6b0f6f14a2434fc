"""What any program needs of its machine: files, folders, the console, processes and devices."""
