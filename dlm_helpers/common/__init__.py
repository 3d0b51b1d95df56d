"""What any part may need: devices, safe files, child processes, and where things are."""
