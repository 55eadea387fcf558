"""Running methods on sources: single runs, fused sweeps and studies."""
