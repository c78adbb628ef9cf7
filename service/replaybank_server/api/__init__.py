"""HTTP: guards, codecs and routes."""
