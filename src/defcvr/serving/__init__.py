"""Taking what was learned elsewhere: scored files, ONNX graphs and row weights."""
