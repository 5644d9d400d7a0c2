"""Bijections as modules.

``layer(u, context=None)`` maps base to data, and ``layer.inverse(x, context=None)`` maps back.
Both return ``(output, logdet)``.
"""
