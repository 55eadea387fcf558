"""Tables, figures and pages, made from stored results without the training stack."""
