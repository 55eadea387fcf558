"""The stages that a click log goes through: `events`, then `snapshot`, then `encoding`."""
