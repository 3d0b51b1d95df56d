"""What any part may need: devices, safe files, child processes, and where things are."""

import os

# ONNX Runtime reports to its makers unless this is set before it starts. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
