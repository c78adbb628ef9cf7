"""What client and server share: errors, limits, schemas and the wire format."""
