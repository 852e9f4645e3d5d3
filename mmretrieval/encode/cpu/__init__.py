"""The fast CPU engine: transformer towers as int8 ONNX graphs, built once with torch and then run without it."""
