"""Settings as plain values: their checks, the components that they name, and the presets."""
