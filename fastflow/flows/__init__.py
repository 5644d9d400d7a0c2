"""Densities: `Flow`, and the ready-made flows."""
